// Times the npm peer through its public API. Reads {messages, maxBytes, rounds}, and prints the median in ms.
import { readFileSync } from 'node:fs'
import { Context } from '@deepseek-ai/cordis'
import { SessionReferenceResolver } from '@deepseek-ai/dsh-session-reference'

const { messages, maxBytes, rounds } = JSON.parse(readFileSync(0, 'utf8'))
const events = messages.map(({ role, content: text }, seq) => {
  const said = { role, content: [{ type: 'text', text }], source: { kind: role === 'user' ? 'user' : 'model' } }
  return { type: `${role}/message`, seq, data: role === 'user' ? said : { message: said } }
})
const context = new Context()
context.provide('sessionQuery', { readSurface: async () => ({ session: { id: 's' }, capturedThroughSeq: null, events }) })
const resolver = new SessionReferenceResolver(context, { maxReferenceBytes: maxBytes })

const times = []
while (times.length < rounds) {
  const start = performance.now()
  await resolver.prepare({ id: 'citing' }, [], [{ sessionId: 's' }])
  times.push(performance.now() - start)
}
console.log(times.sort((a, b) => a - b)[rounds >> 1])
