"""Each official SDK API in each of the router's four ways to call it, behind one face."""

import asyncio

import anthropic
import openai

from routefit import anthropic_messages, openai_chat, openai_responses

APIS = ["chat", "responses", "messages"]
WAYS = ["send", "asend", "stream", "astream"]


class Api:
    def __init__(self, name, way):
        self.name, self.way = name, way
        self.loop = asyncio.new_event_loop()
        self._clients = []

    def client(self, root):
        is_async = self.way.startswith("a")
        if self.name == "messages":
            kind, url = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic, root
        else:
            kind, url = openai.AsyncOpenAI if is_async else openai.OpenAI, f"{root}/v1"
        # llama-server hangs up after a stream, so the next request on that connection may be lost.
        headers = {"connection": "close"}
        self._clients.append(kind(base_url=url, api_key="unused", max_retries=0, timeout=120, default_headers=headers))
        return self._clients[-1]

    def sender(self, root):
        return {"chat": openai_chat, "responses": openai_responses, "messages": anthropic_messages}[self.name](
            self.client(root)
        )

    def request(self, messages):
        if self.name == "responses":
            # llama.cpp wants each item's type.
            return {"input": [{"type": "message"} | message for message in messages], "max_output_tokens": 16}
        return {"messages": messages, "max_tokens": 16}

    def send(self, chat, messages, **options):
        """A `Result` of `Served`, with any stream read to its end."""
        result = getattr(chat, self.way)(self.request(messages), **options)
        result = self.loop.run_until_complete(result) if self.way.startswith("a") else result
        return result.map(self._read) if self.way.endswith("stream") else result

    def _read(self, stream):
        async def read_async():
            async with stream:
                return [event async for event in stream]

        if self.way == "astream":
            events = self.loop.run_until_complete(read_async())
        else:
            with stream:
                events = list(stream)
        assert (events[-1], stream.route) == (stream.served.response, stream.served.route)
        return stream.served

    def close(self):
        for client in self._clients:
            if closing := client.close():
                self.loop.run_until_complete(closing)
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()
