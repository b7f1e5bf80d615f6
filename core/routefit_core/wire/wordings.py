"""How providers word their refusals. To teach routefit a new wording, add one row.

A pattern is matched against the error's text in lower case, without quotes and with single spaces. `~` is a gap of up
to 60 characters within a sentence. `{prompt}`, `{limit}`, `{output}` and `{total}` capture a number, and `{n}` skips
one. Repeat nothing without a bound: that keeps matching linear.

The first row that matches gives the kind, so look-alikes come before the broad wordings of overflow. For an overflow,
every matching row gives its numbers. A row with no kind gives numbers only.
"""

from enum import StrEnum


class RefusalKind(StrEnum):
    """Why a provider did not serve a request. Only an overflow is evidence about the window."""

    CONTEXT_OVERFLOW = "context_overflow"
    RATE_LIMIT = "rate_limit"
    OUTPUT_LIMIT = "output_limit"
    PAYLOAD_TOO_LARGE = "payload_too_large"
    OTHER = "other"


OVERFLOW, RATE, OUTPUT, PAYLOAD, OTHER = RefusalKind

_WINDOW = r"(?:context[ _-]?(?:length|window|size|limit)|model[ _]len(?:gth)?|sequence length|max_seq_len|n_ctx)"
_INPUT = r"(?:prompt|input|messages?|conversation|history|context)"
_OUTPUT = r"max(?:imum)?[ _]?(?:new|output|completion)?[ _]?tokens(?:_to_sample)?"
_OVER = r"(?:exceed(?:s|ed|ing)?|(?:longer|larger|greater|more) than|too (?:long|large|big)|(?:not|n.?t) fit)"

WORDINGS: tuple[tuple[RefusalKind | None, str], ...] = (
    # Quotas speak of tokens and limits too.
    (RATE, r"rate[ _-]?limit|throttl|quota|resource.exhausted|too many requests|please wait|tokens_limit_reached"),
    (RATE, r"\b(?:[io]?tpm|tpd|rpm|rpd)\b|per[ -](?:min|sec|hour|day|week|month)|tokens/min|(?:daily|weekly|monthly) "),
    (OTHER, r"credits|billing|insufficient (?:balance|funds)|(?:your|free|current) (?:plan|tier)"),
    # A gateway's own fallback failed: the numbers are another model's.
    (OTHER, r"error doing the fallback"),
    # llama.cpp: a pool that is shared with other requests ran out.
    (OTHER, r"context size has been exceeded|physical batch size|kv cache|out of memory"),
    # A setting or a single field is out of range, whatever the conversation's size.
    (OTHER, r"(?:string|array)[ _](?:too[ _]long|above_max)|budget_tokens|\bnum_ctx ~exceed"),
    # A validator's report, which quotes the request.
    (OTHER, r"\d validation errors?\b|field required|input_value=|, input: [\[{]"),
    # The prompt, or the prompt with the output, against the window.
    (OVERFLOW, r"max(?:imum)? (?:context|prompt) length is {limit}"),
    (OVERFLOW, r"prompt is too long: {prompt} tokens > {limit}"),
    (OVERFLOW, r"prompt is too long: {prompt}, model maximum context length: {limit}"),
    (OVERFLOW, r"exceed context limit: {prompt} \+ {output} > {limit}"),
    (OVERFLOW, r"input tokens exceed the configured limit of {limit}"),
    (OVERFLOW, r"input token count (?:\({prompt}\) )?exceeds the maximum number of tokens allowed \(?{limit}"),
    (OVERFLOW, r"input token count is {prompt} but ~supports up to {limit}"),
    (OVERFLOW, r"too large for model with {limit} maximum context length"),
    (OVERFLOW, r"max_new_tokens must be <= {limit}\. given: {prompt} inputs tokens and {output} max_new_tokens"),
    (OVERFLOW, r"inputs must have less than {limit} tokens\. given: {prompt}"),
    (OVERFLOW, r"range of input length should be \[1, ?{limit}\]"),
    (OVERFLOW, r"requested tokens \({prompt}\) exceed context window of {limit}"),
    (OVERFLOW, r"prompt token count of {prompt} exceeds the limit of {limit}"),
    (OVERFLOW, r"exceeded model token limit:? {limit}"),
    (OVERFLOW, r"max input tokens ?[=:] ?{limit}, (?:got=|request input token count: ){prompt}"),
    (OVERFLOW, r"tokens in the prompt cannot exceed {limit} - received {prompt}"),
    (OVERFLOW, r"too many tokens: size limit exceeded|\(prompt and prediction\) cannot exceed {limit}"),
    (OVERFLOW, r"(?:prompt_tokens \({prompt}\)|max_total_tokens \({n}\)) must be less than ~max_seq_len \({limit}\)"),
    (OVERFLOW, r"messages have {prompt} tokens, which exceeds the max limit of {limit}"),
    (OVERFLOW, r"input tokens {prompt} cannot exceed the total tokens limit {limit}"),
    (OVERFLOW, r"input length \(?{prompt}(?: tokens)?\)? exceeds ~(?:token size|length(?: of)?) \(?{limit}(?= tok|[^ ]|$)"),
    (OVERFLOW, r"n_keep:? \(?{n}\)? ?>= n_ctx:? \(?{limit}"),
    (OVERFLOW, rf"{_INPUT}~ (?:\+|plus|and) (?:the )?(?:requested )?{_OUTPUT}~{_OVER}"),
    (OVERFLOW, r"reduce the length of the messages|context_length_exceeded|too_many_prompt_tokens|exceed_context_size"),
    # Faults of the server or the network that borrow the words of the broad rows below.
    (OTHER, r"deadline exceeded|timed? ?out|failed to load|try again later|user-specified|\berrno\b|tokens remaining|must be at least"),
    # A cap on the output alone, which fails whatever the prompt.
    (OUTPUT, rf"(?<!input ){_OUTPUT}[ =:(]{{1,3}}(?:{{n}}\)? ?)?(?:is too large|must be|should be|value|>|cannot|exceed)"),
    (OUTPUT, rf"(?:range of|invalid(?: value for)?:?) {_OUTPUT}|tokens you requested exceed"),
    (OUTPUT, rf"(?:output|completion) (?:tokens?|length|limit)~{_OVER}|{_OVER}~(?:output|completion) (?:tokens?|limit)"),
    # A cap on bytes, pixels or characters.
    (PAYLOAD, r"\d ?(?:[kmg]i?b|bytes|pixels)\b|text bytes|request_too_large|(?:entity|payload|body|content) too large"),
    (PAYLOAD, rf"\b(?:image|file|pdf|payload|body|message size)s?\b(?! and text)~{_OVER}(?!~(?:token|context))"),
    # Broad wordings, for providers that no row above knows.
    (OVERFLOW, rf"{_OVER}~{_WINDOW}|{_WINDOW}~(?:{_OVER}|overflow|is full)|context (?:the )?overflow"),
    (OTHER, r"\d ?char(?:acter)?s\b|\.(?:name|id|description)\b"),
    (OVERFLOW, rf"\b{_INPUT}(?: length| size| tokens?)?(?: is| was| are)? too (?:long|large)"),
    (OVERFLOW, r"too many (?:input|prompt) tokens|max_prompt_tokens_exceeded|exceed max message tokens"),
    (OVERFLOW, rf"\b{_INPUT}\b~{_OVER}~(?:tokens?\b|max(?:imum)? (?:allowed )?(?:input |prompt )?length)"),
    (OVERFLOW, rf"(?:input|prompt) tokens?~{_OVER}~(?:limit|max)|(?:input|prompt) tokens? limit exceeded"),
    (OVERFLOW, rf"(?:prompt has|you passed) {{n}} (?:input )?tokens.{{0,80}}{_WINDOW}"),
    (OVERFLOW, r"(?:上下文|输入|prompt) ?(?:长度)?(?:超长|过长|超过|超出)"),
    # Numbers, wherever they stand.
    (None, rf"{_WINDOW}(?: limit)?(?: is| of|:|=)?(?: only)? \(?{{limit}}(?= tok|\)|[.,;}}]|$| \|)"),
    (None, r"the limit for this model is {limit} tokens|while limit is {limit}"),
    (None, r"(?:messages resulted in|(?:request|prompt) (?:contains|has)|you passed) (?:at least )?{prompt} (?:input )?tokens"),
    (None, r"(?:request|input|prompt) \((?:length )?{prompt}(?: tokens\)|\) is longer)"),
    (None, r"{prompt} tokens (?:from the input messages|in the messages[,.] please)"),
    (None, r"requested (?:about )?{total} tokens \([^)]{0,160} {output} (?:in|for) the (?:completion|output)\)"),
    (None, r"requested (?:about )?{prompt} tokens \((?:(?!completion|output)[^)]){1,160}\)"),
    (None, r"n_prompt_tokens ?[=:] ?{prompt}"),
)  # fmt: skip
