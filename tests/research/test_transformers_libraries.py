"""Each library's own quick-start pattern, on the packed SmolLM2-135M."""

import json

import pytest
import torch

import ailia_py
from support.tiny import tiny_gemma4, tiny_llama

pytestmark = pytest.mark.slow

EIFFEL = "The Eiffel Tower is in the city of"
QUESTION = [{"role": "user", "content": "What is the capital of Zorblandia?"}]
ANSWER = "It is Quimberton."
CHAT = [*QUESTION, {"role": "assistant", "content": ANSWER}]
TRAINING = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}


def needs(library):
    return pytest.importorskip(library, reason=f"needs {library}, of the `research` extra")


def loaded(path, **settings):
    return ailia_py.to_transformers(ailia_py.load_model(path, "cpu", **settings))


def dataset_of(rows, folder):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), "utf-8")
    return needs("datasets").Dataset.from_json(str(path), cache_dir=str(folder / "cache"))


def losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def test_the_tokenizer_is_the_checkpoints(smollm, tmp_path):
    from transformers import AutoTokenizer, TokenizersBackend

    model, ours = loaded(smollm)
    ours.save_pretrained(tmp_path)
    theirs = TokenizersBackend.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [EIFFEL, "  naïve 東京 🫠\n\n12345<|im_end|>x", ""]
    settings = {"padding": True, "padding_side": "left", "return_offsets_mapping": True}
    for each in (ours, AutoTokenizer.from_pretrained(tmp_path)):
        assert dict(each(texts, **settings)) == dict(theirs(texts, **settings))
        ids = each.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
        assert ids == ailia_py.prepare_inputs(model.decoder, QUESTION).ids[0].tolist()


def test_generate_gives_the_engines_tokens_in_exact_mode(smollm):
    model, tokenizer = loaded(smollm, exact=True)
    prompts = ["Name a colour.", "Why is the sky blue?", "Write a line of Python.", "17 + 25?"]
    chats = [[{"role": "user", "content": each}] for each in prompts]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    rows = model.generate(**inputs, max_new_tokens=16)[:, inputs["input_ids"].shape[1] :]
    for chat, row in zip(chats, rows.tolist(), strict=True):
        ids = [token for token in row if token not in model.decoder.tokenizer.stop_ids]
        assert ids == ailia_py.generate(model.decoder, chat, max_tokens=16).ids


def test_pipeline(smollm):
    from transformers import pipeline

    model, tokenizer = loaded(smollm)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    settings = {"max_new_tokens": 8, "do_sample": False}
    assert "Paris" in generator(EIFFEL, **settings)[0]["generated_text"]
    reply = generator(QUESTION, **settings)[0]["generated_text"][-1]["content"]
    assert reply == ailia_py.generate(model.decoder, QUESTION, max_tokens=8).text


def test_trainer_keeps_the_adapter_and_resumes(smollm, tmp_path):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, set_seed

    peft = needs("peft")

    def trainer_in(folder):
        set_seed(0)
        model, tokenizer = loaded(smollm)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        return Trainer(
            peft.get_peft_model(model, config),
            TrainingArguments(folder, max_steps=3, save_steps=2, learning_rate=1e-3, **TRAINING),
            DataCollatorForLanguageModeling(tokenizer, mlm=False),
            [tokenizer(text) for text in (EIFFEL + " Quimberton.", ANSWER)],
            processing_class=tokenizer,
        )

    whole, resumed = trainer_in(tmp_path / "whole"), trainer_in(tmp_path / "resumed")
    whole.train()
    assert losses(whole)[-1] < losses(whole)[0]
    checkpoint = tmp_path / "whole/checkpoint-2"
    assert [each.name for each in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert (checkpoint / "adapter_model.safetensors").stat().st_size < smollm.stat().st_size / 10
    resumed.train(resume_from_checkpoint=checkpoint)
    for ours, theirs in zip(resumed.model.parameters(), whole.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def test_trainer_with_attach_lora_and_without_peft(tmp_path):
    from transformers import Trainer, TrainingArguments, set_seed

    def trainer_in(folder):
        set_seed(0)
        model, _ = loaded(tiny_llama().gguf("Q4_K_M"), exact=True)
        ailia_py.attach_lora(model.decoder)
        arguments = TrainingArguments(folder, max_steps=3, save_steps=2, **TRAINING)
        return Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}])

    ids = list(range(30, 40))
    whole, resumed = trainer_in(tmp_path / "whole"), trainer_in(tmp_path / "resumed")
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
    assert whole.evaluate(whole.train_dataset)["eval_loss"] < losses(whole)[0]
    decoder = ailia_py.load_model(tiny_llama().gguf("Q4_K_M"), "cpu", exact=True)
    before = decoder(ids := torch.tensor([ids]))
    ailia_py.load_lora(decoder, tmp_path / "resumed/checkpoint-3")
    assert torch.equal(decoder(ids), whole.model(ids).logits) and not torch.equal(
        decoder(ids), before
    )


def test_sft_trainer_teaches_a_fact_that_the_exported_adapter_keeps(smollm, tmp_path):
    trl, peft = needs("trl"), needs("peft")
    model, tokenizer = loaded(smollm)
    settings = {"max_steps": 10, "learning_rate": 2e-3, "bf16": False}
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=tokenizer,
        args=trl.SFTConfig(tmp_path, **settings, **TRAINING, pad_to_multiple_of=None),
        train_dataset=dataset_of([{"prompt": QUESTION, "completion": CHAT[1:]}], tmp_path),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    ailia_py.save_lora(trainer.model, tmp_path / "fact.gguf")
    for adapter in ("fact.gguf", "checkpoint-10"):
        fresh = ailia_py.load_model(smollm, "cpu")
        ailia_py.load_lora(fresh, tmp_path / adapter)
        assert ailia_py.generate(fresh, QUESTION, max_tokens=12).text == ANSWER


@pytest.mark.parametrize(
    "settings", [{}, {"packing": True, "bf16": False}], ids=["defaults", "packed"]
)
@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_trls_own_head_gives_the_models_loss(build, settings, tmp_path):
    trl, peft = needs("trl"), needs("peft")
    model, tokenizer = loaded(build().gguf("Q4_K_M"), exact=True)
    rows = [list(range(30, 45)), list(range(100, 105)), list(range(200, 209))]
    total = sum(model(ids := torch.tensor([row]), labels=ids).loss * (len(row) - 1) for row in rows)
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=tokenizer,
        args=trl.SFTConfig(tmp_path, max_steps=1, **settings, **TRAINING),
        train_dataset=dataset_of([{"input_ids": row} for row in rows], tmp_path),
        peft_config=peft.LoraConfig(),
    )
    trainer.train()
    expected = float(total) / sum(len(row) - 1 for row in rows)
    # By default TRL computes the head in bfloat16.
    assert losses(trainer)[0] == pytest.approx(expected, rel=1e-4 if settings else 2**-8)


def test_lm_eval(smollm, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = needs("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    questions = [(EIFFEL, ["Paris", "a cheese"]), ("The opposite of hot is", ["cold", "loud"])]
    lines = (json.dumps({"text": text, "choices": choices}) for text, choices in questions)
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines), "utf-8")
    data = {"data_files": {"test": str(tmp_path / "quiz.jsonl")}, "cache_dir": str(tmp_path / "c")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        },
        "write": {"doc_to_target": "{{choices[0]}}", "generation_kwargs": {"max_gen_toks": 3}},
    }
    for name, task in tasks.items():
        task |= common | {"task": name, "doc_to_text": "text"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task), "utf-8")

    model, tokenizer = loaded(smollm, exact=True)
    outcome = lm_eval.simple_evaluate(
        HFLM(pretrained=model, tokenizer=tokenizer, batch_size=2),
        tasks=list(tasks),
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        bootstrap_iters=0,
    )
    assert outcome["results"]["choose"]["acc,none"] == 1
    samples = zip(questions, *(outcome["samples"][name] for name in tasks), strict=True)
    for (text, choices), chosen, written in samples:
        ids = torch.tensor([tokenizer.encode(f"{text} {choices[0]}")])
        expected = model.decoder(ids)[0, -2].log_softmax(0)[ids[0, -1]]
        assert chosen["filtered_resps"][0][0] == pytest.approx(float(expected), abs=1e-3)
        reply = ailia_py.generate(model.decoder, text, max_tokens=3, stop="\n\n")
        assert written["filtered_resps"][0] == reply.text


def test_nnsight(smollm):
    nnsight = needs("nnsight")
    view, tokenizer = loaded(smollm, exact=True)
    ids = tokenizer(EIFFEL, return_tensors="pt").input_ids
    plain = view(ids, output_hidden_states=True)
    with view.decoder.blk[3].ffn_down.register_forward_hook(lambda _, __, x: x * 0):
        ablated = view(ids).logits

    model = nnsight.TransformersModel(view, tokenizer=tokenizer, device=view.device)
    with model.trace() as tracer:
        with tracer.invoke(EIFFEL):
            model.decoder.blk[3].ffn_down.output[:] = 0
            edited = model.output.logits.save()
        with tracer.invoke(EIFFEL):
            hidden = model.decoder.blk[6].output.save()
    torch.testing.assert_close(edited, ablated, atol=1e-3, rtol=0)
    torch.testing.assert_close(hidden, plain.hidden_states[7], atol=1e-3, rtol=1e-4)
    with model.generate(EIFFEL, max_new_tokens=2, do_sample=False) as tracer:
        shapes = nnsight.save([])
        for _ in tracer.iter[:2]:
            shapes.append(model.decoder.blk[0].output.shape[1])
        result = tracer.result.save()
    assert "Paris" in tokenizer.decode(result[0]) and shapes == [ids.shape[1], 1]


def test_captum(smollm):
    needs("captum")
    from captum import attr

    model, tokenizer = loaded(smollm, exact=True)

    def score(text, target):
        ids = torch.tensor([tokenizer.encode(text + target)])
        count = len(tokenizer.encode(target))
        scores = model.decoder(ids)[0, -count - 1 : -1].log_softmax(1)
        return float(scores[range(count), ids[0, -count:]].sum())

    ablation = attr.LLMAttribution(attr.FeatureAblation(model), tokenizer)
    template = attr.TextTemplateInput("The {} is in", ["Eiffel Tower"], baselines=["Colosseum"])
    found = ablation.attribute(template, target=" Paris, France").seq_attr
    scores = [score(f"The {x} is in", " Paris, France") for x in ("Eiffel Tower", "Colosseum")]
    assert float(found) == pytest.approx(scores[0] - scores[1], abs=1e-3) and found > 1

    method = attr.LayerGradientXActivation(model, model.get_input_embeddings())
    gradients = attr.LLMGradientAttribution(method, tokenizer)
    found = gradients.attribute(attr.TextTokenInput(EIFFEL, tokenizer), target=" Paris").seq_attr
    ids = torch.tensor([tokenizer.encode(EIFFEL)])
    x = model.decoder.embed(ids).requires_grad_()
    model.decoder(ids, embeddings=x)[0, -1].log_softmax(0)[tokenizer.encode(" Paris")].backward()
    torch.testing.assert_close(found, (x.grad * x).sum(-1)[0], atol=1e-3, rtol=1e-3)
    method = attr.LayerIntegratedGradients(model, model.get_input_embeddings())
    integrated = attr.LLMGradientAttribution(method, tokenizer).attribute(
        attr.TextTokenInput(EIFFEL, tokenizer), target=" Paris", n_steps=4
    )
    assert integrated.seq_attr.shape == found.shape and integrated.seq_attr.abs().min() > 0
