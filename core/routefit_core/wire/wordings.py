"""How providers word their refusals. To teach routefit a new wording, add one row.

A pattern is matched against the provider's own words in lower case, without quotes and with single spaces. `~` is a gap
of up to 60 characters within a sentence. `{n}` skips a number, and these capture one:

- `{prompt}` is the prompt's size, and `{least}` is a lower bound on it. `{total}` is the prompt plus the `{output}`.
- `{limit}` is the window, or the cap on input.
- `{cap}` is the largest output allowed, and `{below}` is one more than that.

The first row of `WORDINGS` that matches gives the kind, so look-alikes come before the broad wordings of overflow. For
an overflow, every matching row gives its numbers. For an output limit, the rows of `OUTPUT_CAPS` do. A row with no kind
gives numbers only. Repeat nothing without a bound: that keeps matching linear.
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

_AT_MOST = (
    r"(?:<=|≤|(?:less|smaller|lower) (?:than )?or equal to|at most|up to|(?:no|not|not be) (?:more|greater|larger|higher) than"
    r"|(?:not|cant) exceed)"
)
_BOUND = r"(?:limit|max(?:imum)?|cap|allowed|value|length|count|tokens)(?: of| is|:|=)? ?\(?"
_PROMPT_TOKENS = (
    r"(?<!\+ )(?<!and )(?<!plus )(?<!max )(?<!maximum )\b(?:input|prompt)[ _]tokens?(?: count| length)?(?: of| is|:)?"
)
_IS_TOKENS = r"(?! ?(?:[-+*%]|minus|input|prompt|char|byte|[kmg]i?b))"
_SETTING = rf"(?<!input )(?:{_OUTPUT}|max_gen_len|max_?token_?count|num_predict)"

WORDINGS: tuple[tuple[RefusalKind | None, str], ...] = (
    # Quotas speak of tokens and limits too.
    (RATE, r"rate[ _-]?limit|throttl|quota|resource.exhausted|too many requests|please wait|tokens_limit_reached"),
    (RATE, r"\b(?:[io]?tpm|tpd|rpm|rpd)\b|per[ -](?:min|sec|hour|day|week|month)|tokens/min|(?:daily|weekly|monthly) "),
    (OVERFLOW, r"supports only \d{1,7}[km]? (?:tokens of )?context"),  # A plan may allow a smaller window.
    (OTHER, r"credits|billing|insufficient (?:balance|funds)|(?:your|free|current) (?:plan|tier)"),
    # A gateway's own fallback failed: the numbers are another model's.
    (OTHER, r"error doing the fallback"),
    # llama.cpp: a pool that is shared with other requests ran out.
    (OTHER, r"context size has been exceeded|physical batch size|kv cache|out of memory"),
    # A setting or a single field is out of range, whatever the conversation's size.
    (OTHER, r"(?:string|array)[ _](?:too[ _]long|above_max)|budget_tokens|\bnum_ctx ~exceed"),
    (OTHER, rf"{_OVER} (?:the )?max(?:imum)? (?:allowed )?number of (?:images|tools|files|documents)"),
    # A validator's report. Only a complaint about the output setting is of use.
    (OUTPUT, rf"{_SETTING} (?:input should be|ensure this value is|failed to satisfy constraint: member must have value) less than"),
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
    (OVERFLOW, r"prompt {prompt} > {limit} maximum context length"),
    (OVERFLOW, r"\bmax tokens of {limit} exceeded|model max length exceeded(?:, max length: ?{limit})?"),
    (OVERFLOW, r"prompt \({prompt} tokens\) is too long(?: and exceeds (?:the )?limit of {limit})?"),
    (OVERFLOW, rf"\b(?:input|prompt)(?: length| tokens)? (?:is )?{_OVER} (?:the )?max[ _]tokens"),
    (OVERFLOW, r"input tokens \({prompt}\) has exceeded max_prompt_tokens \({limit}\)"),
    (OVERFLOW, r"> context_window: {limit} - input_tokens: {prompt}"),
    (OVERFLOW, rf"{_PROMPT_TOKENS} (?:must|should|can) ?(?:be )?{_AT_MOST} {{limit}}{_IS_TOKENS}(?:(?: tokens)?[,.] (?:but )?got {{prompt}})?"),
    (OVERFLOW, rf"tokens in (?:the )?(?:request|prompt|input) (?:is |are )?{_OVER} (?:the )?(?:max|model|limit)"),
    (OVERFLOW, rf"you passed {{n}} input (?:tokens|characters).{{0,80}}{_WINDOW}"),
    (OVERFLOW, rf"\b(?:input|prompt) exceeds (?:the )?(?:models? )?(?:maximum )?{_WINDOW}"),
    (OVERFLOW, rf"{_INPUT}~ (?:\+|plus|and) (?:the )?(?:number of )?(?:requested )?(?:{_OUTPUT}|(?:output|completion)[ _](?:tokens|length))~(?:{_OVER}|be {_AT_MOST}|be less than)"),
    (OVERFLOW, rf"{_OUTPUT}(?: \(?{{n}}\)?)? (?:\+|plus) (?:the )?{_INPUT}~(?:{_OVER}|be {_AT_MOST}|be less than)"),
    (OVERFLOW, rf"requires (?:approximately |about )?{{prompt}} tokens, but ~{_WINDOW}~ is {{limit}}"),
    (OVERFLOW, r"(?:input tokens length is {prompt}\..{0,60})?range of total length should be (?:less than or equal to |\[1, ?){limit}"),
    (OVERFLOW, r"prompt (?:length|tokens) \({prompt}\) (?:exceeds|cannot be greater than) ~(?:input|prompt) length \({limit}\)"),
    (OVERFLOW, r"no user query found in messages"),  # Ollama cut the user's message out, and the template missed it.
    (OVERFLOW, r"reduce the length of the messages|context_length_exceeded|too_many_prompt_tokens|exceed_context_size"),
    # Faults of the server or the network that borrow the words of the broad rows below.
    (OTHER, r"deadline exceeded|timed? ?out|failed to load|try again later|user-specified|\berrno\b|tokens remaining|must be at least"),
    # The output setting is too small, or is not a number.
    (OTHER, rf"{_SETTING}~(?:below minimum|be (?:a )?positive|be an integer(?! (?:between|in|from))|(?<!not )be (?:greater than|>)(?!~(?:less|<)))"),
    # A cap on the output alone, which fails whatever the prompt.
    (OUTPUT, rf"{_SETTING}~(?:above (?:the )?maximum|out of range|(?:must|should) be (?:between|in |less|<)|{_AT_MOST}|取值范围|参数非法|不能超过)"),
    (OUTPUT, rf"{_SETTING}(?:[ =:(]{{1,3}}(?:of )?{{n}}\)?)? (?:is )?(?:too (?:large|high|big)|(?:greater|larger) than|exceeds)"),
    (OUTPUT, r"supports at most {n} (?:completion|output) tokens"),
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
    (OVERFLOW, r"(?:prompt|input|context)_(?:is_)?too_(?:long|large)|input_length_exceeded"),
    (OVERFLOW, rf"(?:total (?:number of )?tokens|token count)~{_OVER}~(?:model|context)"),
    (OVERFLOW, rf"{_OVER} (?:the )?(?:models? (?:max(?:imum)? )?token limit|max(?:imum)? (?:number of |allowed )?(?:input|prompt) (?:tokens?|length))"),
    (OVERFLOW, rf"\b{_INPUT}\b~{_OVER}~(?:tokens?\b|max(?:imum)? (?:allowed )?(?:input |prompt )?length)"),
    (OVERFLOW, rf"(?:input|prompt) tokens?~{_OVER}~(?:limit|max)|(?:input|prompt) tokens? limit exceeded"),
    (OVERFLOW, rf"prompt has {{n}} (?:input )?tokens.{{0,80}}{_WINDOW}"),
    (OVERFLOW, r"(?:上下文|输入|prompt) ?(?:长度)?(?:超长|过长|超过|超出)|(?:超过|超出)了?(?:模型的?)?(?:最大)?(?:上下文|输入长度)"),
    # Numbers, wherever they stand.
    (None, rf"(?<!current )(?<!requested )(?<!input )(?<!prompt )(?<!total )(?<!your ){_WINDOW}(?: limit)?(?: is| of|:|=)?(?: only)? \(?{{limit}}"
           r"(?= tok|\)|[.,;}]|$| \|)(?!(?: tokens)?\)?,? (?:which )?(?:exceeds|is (?:longer|larger|greater|too)|>))"),
    (None, r"maximum context length (?:of|for) [^ ]{1,80} is {limit}"),
    (None, rf"{_WINDOW}(?: for this model)? \({{prompt}} > {{limit}}\)"),
    (None, rf"{_PROMPT_TOKENS} \(?{{prompt}}\)? exceeds?\b(?:~{_BOUND}{{limit}}(?= tok|\)|[.,;]|$| \|))?"),
    (None, r"(?:request|prompt) (?:contains|has) at least {least} (?:input )?tokens"),
    (None, r"prompt \((?:total )?length {prompt}\) (?:plus the number of requested|is too long)"),
    (None, r"the limit for this model is {limit} tokens|while limit is {limit}"),
    (None, r"(?:messages resulted in|(?:request|prompt) (?:contains|has)|you passed) {prompt} (?:input )?tokens"),
    (None, r"(?:request|input|prompt) \((?:length )?{prompt}(?: tokens\)|\) is longer)"),
    (None, r"{prompt} tokens (?:from the input messages|in the messages[,.] please)"),
    (None, r"requested (?:about )?{total} tokens \([^)]{0,160} {output} (?:in|for) the (?:completion|output)\)"),
    (None, r"requested (?:about )?{prompt} tokens \((?:(?!completion|output)[^)]){1,160}\)"),
    (None, r"n_prompt_tokens ?[=:] ?{prompt}"),
)  # fmt: skip

# "Between 1 and N" does not say whether N is allowed, so no row reads it.
OUTPUT_CAPS = (
    rf"{_SETTING}~{_AT_MOST} ?{{cap}}{_IS_TOKENS}",
    rf"{_SETTING}~(?:must|should) be (?:less than|<) {{below}}{_IS_TOKENS}",
    rf"{_SETTING}~\[[01], ?(?:{{cap}}\]|{{below}}\))",
    rf"{_SETTING}~(?:\(inclusive\) to|between [01] and) (?:{{below}} \(exclusive|{{cap}},? \(?inclusive)",
    rf"{_SETTING}:? {{n}} > {{cap}}{_IS_TOKENS}",
    rf"{_SETTING}~above maximum value[.,] expected a value <= {{cap}}",
    rf"{_SETTING}~(?:exceeds?|(?:greater|larger) than) (?:(?!remain|availab|left)[a-z_= ]){{0,60}}?(?:{_BOUND}|{_WINDOW}(?: of |=| \()){{cap}}{_IS_TOKENS}",
    r"(?:supports|allows) (?:at most|up to|a maximum of) {cap} (?:completion|output) tokens",
    r"(?:output|completion) (?:token )?limit (?:of|is) {cap}|{cap}, the maximum output",
)  # fmt: skip
