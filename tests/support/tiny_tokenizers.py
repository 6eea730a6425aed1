"""Small tokenizers, trained on the spot, and a chat template for each family."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = """The capital of France is Paris, and the capital of Japan is Tokyo.
Describe this image. It shows a red circle and a blue square on a white background.
Transcribe this audio. Hello there! What is the weather like today? It is raining.
You are a helpful assistant. The user asks a question and the model writes an answer.
Call the tool with a name and its arguments, then read the response and think about it.
system user model assistant thought declaration description parameters properties required
one two three four five six seven eight nine ten 1234567890 こんにちは 世界"""

CHATML_TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}"""

IDEFICS3_TEMPLATE = """\
{{- '<|im_start|>' -}}
{%- for message in messages -%}
  {%- set parts = [{'type': 'text', 'text': message.content}]
      if message.content is string else message.content -%}
  {{- message.role | capitalize + (':' if parts[0].type == 'image' else ': ') -}}
  {%- for part in parts -%}{{- part.text if part.type == 'text' else '<image>' -}}{%- endfor -%}
  {{- '<end_of_utterance>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}Assistant:{%- endif -%}"""

GEMMA4_TEMPLATE = """\
{%- macro value(x) -%}
  {%- if x is string -%}<|"|>{{ x }}<|"|>
  {%- elif x is mapping -%}
    {{- '{' -}}
    {%- for key, item in x | dictsort -%}
      {{- key }}:{{ value(item) }}{{ '' if loop.last else ',' -}}
    {%- endfor -%}
    {{- '}' -}}
  {%- elif x is iterable -%}
    [{%- for item in x -%}{{ value(item) }}{{ '' if loop.last else ',' }}{%- endfor -%}]
  {%- else -%}{{ x | tojson }}{%- endif -%}
{%- endmacro -%}
{%- macro content(parts) -%}
  {%- if parts is string -%}{{ parts | trim }}
  {%- else -%}
    {%- for part in parts or [] -%}
      {{- part.text | trim if part.type == 'text' else '<|' + part.type + '|>' -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{{- bos_token -}}
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools or enable_thinking -%}
  {{- '<|turn>system\\n' + ('<|think|>\\n' if enable_thinking else '') -}}
  {{- content(messages[0].content) if has_system else '' -}}
  {%- for tool in tools or [] -%}
    <|tool>declaration:{{ tool.function.name -}}
    {{- value({'description': tool.function.description or '',
               'parameters': tool.function.parameters or {}}) -}}
    <tool|>
  {%- endfor -%}
  {{- '<turn|>\\n' -}}
{%- endif -%}
{%- set turn = namespace(open=false, calls=[]) -%}
{%- for message in messages[1 if has_system else 0:] -%}
  {%- if message.role == 'tool' -%}
    {%- set call = turn.calls | selectattr('id', 'eq', message.tool_call_id) | first -%}
    <|tool_response>response:{{ call.function.name if call else message.name -}}
    {{- value({'value': content(message.content)}) }}<tool_response|>
  {%- else -%}
    {%- if not (turn.open and message.role == 'assistant') -%}
      {{- '<turn|>\\n' if turn.open else '' -}}
      {{- '<|turn>' + ('model' if message.role == 'assistant' else message.role) + '\\n' -}}
    {%- endif -%}
    {%- set turn.calls = message.tool_calls or [] -%}
    {%- set turn.open = turn.calls | length > 0 -%}
    {%- if turn.open and message.reasoning_content -%}
      {{- '<|channel>thought\\n' + message.reasoning_content + '\\n<channel|>' -}}
    {%- endif -%}
    {{- content(message.content) -}}
    {%- for call in turn.calls -%}
      {{- '<|tool_call>call:' + call.function.name + value(call.function.arguments) -}}
      <tool_call|>
    {%- endfor -%}
    {{- '' if turn.open else '<turn|>\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and not turn.open -%}{{- '<|turn>model\\n' -}}{%- endif -%}"""

CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
IDEFICS3_TOKENS = [
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
]
# These have their real ids, as do the newline runs and the byte tokens.
GEMMA4_LOW_TOKENS = {
    0: "<pad>",
    1: "<eos>",
    2: "<bos>",
    3: "<unk>",
    4: "<mask>",
    46: "<|tool>",
    47: "<tool|>",
    48: "<|tool_call>",
    49: "<tool_call|>",
    50: "<|tool_response>",
    51: "<tool_response|>",
    52: '<|"|>',
    98: "<|think|>",
    100: "<|channel>",
    101: "<channel|>",
    105: "<|turn>",
    106: "<turn|>",
}
GEMMA4_MEDIA_TOKENS = [
    *("<|image>", "<|audio>", "<|image|>", "<|audio|>"),
    *("<image|>", "<audio|>", "<|video|>"),
]


def byte_level_tokenizer(extra_tokens=()):
    """512 tokens, split as SmolLM does. ChatML's three come first, `extra_tokens` last."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512 - len(extra_tokens),
        special_tokens=CHATML_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS + "\n\n\n"], trainer)
    tokenizer.add_special_tokens(list(extra_tokens))
    return tokenizer


def gemma4_tokenizer():
    """768 tokens: BPE over characters, with byte fallback. The media tokens come last."""
    low = {id: f"<unused{id}>" for id in range(238)} | GEMMA4_LOW_TOKENS
    low |= {107: "\n", 108: "\n\n", 109: "\n\n\n", 212: "</s>"}
    texts = [*low.values(), *(f"<0x{byte:02X}>" for byte in range(256))]

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        vocab_size=768 - len(texts) - len(GEMMA4_MEDIA_TOKENS),
        initial_alphabet=[chr(code) for code in range(33, 127)],
        show_progress=False,
    )
    learner.train_from_iterator(CORPUS.splitlines(), trainer)
    learned = json.loads(learner.to_str())["model"]
    texts += [*sorted(learned["vocab"], key=learned["vocab"].get), *GEMMA4_MEDIA_TOKENS]
    merges = [("\n\n", "\n"), ("\n", "\n"), *map(tuple, learned["merges"])]

    vocabulary = {text: id for id, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens([*GEMMA4_LOW_TOKENS.values(), *GEMMA4_MEDIA_TOKENS])
    return tokenizer
