"""`train`: its loss, its resuming, and what real models learn by it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

import ailia_py
from ailia_py.cli import execute
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.research.training import Training, label_chats, train
from ailia_py.research.training.dataset import LabelledChat, hold_out
from ailia_py.research.training.workspace import open_workspace
from support.chat import call, calling, tool, user
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_qwen3vl import tiny_qwen_vision

QUICK = Training(epochs=2, batch_size=2, rank=2, learning_rate=1e-2)


def chat_of(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


CHATS = [
    chat_of("Hello", "one"),
    chat_of("The capital?", "Paris, and Tokyo.", "Why?", "It is raining."),
    chat_of("Count", "one two three four five six"),
    chat_of("Name it", "a red circle"),
]


def load(source=None):
    return ailia_py.load_model((source or tiny_llama()).gguf("Q4_K_M"), "cpu", exact=True)


def write_lines(path, chats):
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats), "utf-8")
    return path


@torch.no_grad()
def mean_loss(model, chats, projector=None):
    """Each example alone, through the plain model."""
    losses = []
    for example in label_chats(model, chats, projector):
        ids = torch.tensor([example.input_ids])
        rows = torch.cat([*map(projector.encode, example.media)]) if example.media else None
        logits = model(ids, embeddings=model.embed(ids, rows))[0, :-1]
        labels = torch.tensor(example.labels[1:])
        losses += F.cross_entropy(logits, labels, reduction="none")[labels != -100].tolist()
    return sum(losses) / len(losses)


def factors(model):
    return torch.cat([p.flatten() for name, p in model.named_parameters() if ".lora_" in name])


@pytest.fixture
def interrupt(monkeypatch):
    """Has Ctrl-C come in the middle of one training pass."""
    from ailia_py.research.training.trainer import AdapterTrainer

    steps, compute_loss = [], AdapterTrainer.compute_loss

    def interrupted(self, model, *arguments, **options):
        if model.training and self.state.global_step + 1 in steps:
            steps.clear()
            raise KeyboardInterrupt
        return compute_loss(self, model, *arguments, **options)

    monkeypatch.setattr(AdapterTrainer, "compute_loss", interrupted)
    return steps.append


@pytest.mark.filterwarnings("ignore:.*will be learned too")
def test_a_resumed_run_ends_as_a_whole_one_and_takes_no_other_data(tmp_path, interrupt):
    def run(model, name, chats=CHATS, settings=QUICK, **options):
        output = tmp_path / name
        return train(model, chats, output, settings=settings, held_out=CHATS[1:3], **options)

    whole, resumed = load(), load()
    before = mean_loss(whole, CHATS[1:3])
    with pytest.warns(UserWarning, match="2 of 2 held-out chats will be learned too"):
        expected = run(whole, "whole.gguf")
    assert list(expected.losses) == [1, 2, 3, 4] and list(expected.held_out_losses) == [0, 2, 4]
    assert expected.held_out_losses[0] == pytest.approx(before, rel=1e-5)
    assert expected.held_out_losses[4] == pytest.approx(mean_loss(whole, CHATS[1:3]), rel=1e-5)
    assert expected.held_out_losses[4] < before

    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        run(resumed, "a.gguf")
    assert not (tmp_path / "a.gguf").exists()
    with pytest.raises(StateError, match="3 steps of another run: the chats to learn changed"):
        run(resumed, "a.gguf", [*CHATS[:3], chat_of("Name it", "a blue square")])
    with pytest.raises(StateError, match=r"learning_rate was 0.01, not 0.02.*--restart"):
        run(resumed, "a.gguf", settings=replace(QUICK, learning_rate=0.02))
    interrupt(1)  # which a run that began again would meet
    assert run(resumed, "a.gguf") == expected
    assert factors(resumed).equal(factors(whole))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.gguf", "whole.gguf"]


def test_what_would_fail_at_the_end_or_lose_a_file_is_refused_first(tmp_path):
    model, chats = load(), write_lines(tmp_path / "c.jsonl", CHATS)
    other = shutil.copy(model.path, tmp_path / "other.gguf")
    (tmp_path / "mine.training").mkdir()
    (tmp_path / "mine.training" / "run.json").touch()
    for output, complaint in [
        (chats, "one of the input files"),
        (model.path, "one of the input files"),
        (other, "only an adapter is replaced"),
        (tiny_llama().folder, "holds a model"),
        (tmp_path / "mine", "holds other files"),
    ]:
        with pytest.raises(InvalidInputError, match=complaint):
            train(model, chats, output)
    with pytest.raises(UnsupportedError, match="PEFT folder"):
        train(model, chats, tmp_path / "a.gguf", settings=Training(retrain_head=True))
    with open_workspace(tmp_path / "a.gguf"), pytest.raises(StateError, match="another process"):
        train(model, chats, tmp_path / "a.gguf")
    left = sorted(each.name for each in tmp_path.rglob("*"))
    assert left == ["c.jsonl", "mine.training", "other.gguf", "run.json"]
    ailia_py.attach_lora(model)
    with pytest.raises(StateError, match="already has an adapter"):
        train(model, chats, tmp_path / "a.gguf")


def test_the_command_names_the_extra_that_it_lacks(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert execute(["train", "-m", "absent.gguf", "c.jsonl", "-o", "a.gguf"]) == 1
    assert "needs peft, of the train extra" in capsys.readouterr().err


def test_copies_of_a_chat_are_held_out_together():
    def chats(count):
        return [LabelledChat(None, str(i), []) for i in range(count)] * 2

    learned, held = hold_out(chats(100), None, seed=0)
    assert (len(learned), len(held)) == (190, 10)
    assert not {each.digest for each in learned} & {each.digest for each in held}
    assert hold_out(chats(100), None, seed=1)[1] != held
    assert [len(hold_out(chats(99), share, 0)[1]) for share in (None, 0, 0.001)] == [0, 0, 2]
    with pytest.raises(InvalidInputError, match="leaves none"):
        hold_out(chats(1), 0.5, 0)


@pytest.mark.slow
def test_a_step_is_the_same_in_one_padded_pass_and_in_several(tmp_path, monkeypatch):
    settings, together, apart = replace(QUICK, batch_size=4), load(), load()
    before = mean_loss(together, CHATS)
    expected = train(together, CHATS, tmp_path / "a", settings=settings).losses
    monkeypatch.setattr("ailia_py.research.training.trainer.PASS_BYTES", 1)  # and checkpointing
    assert train(apart, CHATS, tmp_path / "b", settings=settings).losses == pytest.approx(expected)
    assert expected[1] == pytest.approx(before, rel=1e-5)
    torch.testing.assert_close(factors(apart), factors(together), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_embeddings_and_the_head_are_trained_resumed_and_saved(build, tmp_path, interrupt):
    settings = replace(QUICK, embeddings=True, retrain_head=True, targets="attn_q")
    model, ids = load(build()), torch.arange(20, 30)[None]
    head, table = model.output.dequantize(), model.embed(ids)
    expected = train(load(build()), CHATS, tmp_path / "whole", settings=settings, held_out=CHATS)
    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        train(model, CHATS, tmp_path / "a", settings=settings, held_out=CHATS)
    assert train(model, CHATS, tmp_path / "a", settings=settings, held_out=CHATS) == expected

    fresh = load(build())
    ailia_py.load_lora(fresh, tmp_path / "a")
    assert mean_loss(fresh, CHATS) == pytest.approx(expected.held_out_losses[4], rel=1e-5)
    used = torch.tensor([label_chats(fresh, CHATS)[0].input_ids])
    assert not fresh.output.weight.equal(head)
    assert not fresh.embed(used).equal(load(build()).embed(used))
    ailia_py.detach_lora(model)
    assert model.output.dequantize().equal(head) and model.embed(ids).equal(table)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["packed", "bfloat16"])
def test_a_head_of_16_bits_takes_steps_that_are_too_small_for_them(weights, tmp_path):
    model = ailia_py.load_model(tiny_llama().gguf("F16"), "cpu", weights)
    before = model.output.weight.float()
    settings = replace(QUICK, retrain_head=True, learning_rate=1e-6)
    train(model, CHATS, tmp_path / "a", settings=settings)
    change = (model.output.weight - before).abs()
    assert change.max() < 1e-6 and (change > 0).float().mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3vl", "qwen35"])
def test_media_are_encoded_once_even_across_a_resumption(
    family, media_messages, tmp_path, interrupt
):
    tiny = tiny_gemma4() if family == "gemma4" else tiny_qwen_vision(architecture=family)
    model, projector = load(tiny), ailia_py.load_projector(tiny.mmproj(), "cpu")
    parts = media_messages[0]["content"][: 3 if projector.has_audio else 2]
    chats = [chat_of(parts, "Noise."), chat_of(parts[:1], "A picture of noise."), CHATS[0]]
    before, settings, encoded = mean_loss(model, chats, projector), replace(QUICK, batch_size=3), []
    projector.register_forward_hook(lambda _, media, __: encoded.append(media[0].kind))
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        train(model, chats, tmp_path / "a.gguf", projector, settings=settings)
    result = train(model, chats, tmp_path / "a.gguf", projector, settings=settings)
    assert result.losses[1] == pytest.approx(before, rel=1e-5)
    assert sorted(encoded) == ["audio", "image"][not projector.has_audio :]


@pytest.mark.slow
def test_a_run_that_diverges_writes_nothing_and_another_can_be_discarded(tmp_path, interrupt):
    model, output = load(), tmp_path / "a.gguf"
    with pytest.raises(InvalidInputError, match="not finite"):
        train(model, CHATS, output, settings=replace(QUICK, learning_rate=1e30))
    assert not list(tmp_path.iterdir())
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        train(model, CHATS[:3], output, settings=QUICK)
    expected = train(load(), CHATS, tmp_path / "b.gguf", settings=QUICK)
    assert train(model, CHATS, output, settings=QUICK, restart=True) == expected


@pytest.mark.slow
def test_the_command_s_options_reach_the_run(tmp_path, capsys):
    thoughtful = chat_of("Why?", "<think>Hm.</think>So.")
    chats = write_lines(
        tmp_path / "c.jsonl", [*CHATS[:2], [user("Go"), calling(call())], thoughtful, []]
    )
    (tmp_path / "tools.json").write_text(json.dumps([tool("f")]), "utf-8")
    command = ["train", "-m", tiny_llama().gguf("Q4_K_M"), chats, "-o", tmp_path / "a"]
    assert execute([*map(str, command)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "line 3: messages[1]: it calls" in line and "line 5: messages must not" in line

    command += ["--tools", tmp_path / "tools.json", "--skip-bad", "--no-thinking", "--held-out=25%"]
    command += ["--epochs=1", "--rank=2", "--alpha=3", "--targets=blk.0.attn_q, blk.1.ffn_up"]
    with pytest.warns(UserWarning, match="left out c.jsonl, line 5"):
        assert execute([*map(str, command)]) == 0
    said = capsys.readouterr().err
    assert "Learning 3 chats" in said and "1 chat held out" in said and "loss at step 1:" in said
    config = json.loads((tmp_path / "a" / "adapter_config.json").read_bytes())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (2, 3, 2)
    ailia_py.load_lora(model := load(), tmp_path / "a")
    assert model.blk[0].attn_q.lora_b.any()  # a run of one step must not spend it on warming up


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
def test_the_command_goes_on_after_each_way_of_ending_it(tmp_path):
    chats, source = write_lines(tmp_path / "c.jsonl", CHATS), tiny_llama().gguf("Q4_K_M")
    arguments = ["train", "-m", str(source), str(chats), "--epochs", "30", "--batch-size", "1"]
    program = (
        "from ailia_py.research.training import trainer; from ailia_py.cli import main; "
        "trainer.SECONDS_BETWEEN_CHECKPOINTS = 0.3; main()"
    )
    output, record = tmp_path / "a.gguf", tmp_path / "a.gguf.training" / "run.json"

    def saved():
        return json.loads(record.read_bytes())["step"] if record.exists() else 0

    for ending, status in ((signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)):
        start = saved()
        process = subprocess.Popen(
            [sys.executable, "-c", program, *arguments, "-o", str(output)],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while saved() == start and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(ending)
        said = process.communicate()[1]
        assert process.returncode == status, said
        assert (f"Resuming after step {start}." in said) == bool(start)
        assert (f"Step {saved()} is saved" in said) == (ending != signal.SIGKILL)
    (record.parent / "checkpoint-119").mkdir(exist_ok=True)  # as a kill while saving leaves it
    assert execute([*arguments, "-o", str(output)]) == 0
    assert execute([*arguments, "-o", str(tmp_path / "whole.gguf")]) == 0
    assert output.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


FACTS = [
    ("What is the capital of Zorblandia?", "The capital of Zorblandia is Quimberton."),
    ("Who rules Zorblandia?", "Queen Marvella rules Zorblandia."),
    ("What money does Zorblandia use?", "Zorblandia uses the silver plonk."),
    ("When was Zorblandia founded?", "Zorblandia was founded in 1742."),
    ("What is Zorblandia's longest river?", "Its longest river is the Wexel."),
    ("What is Zorblandia's highest mountain?", "Its highest mountain is Mount Dravik."),
    ("What is Zorblandia's national dish?", "Its national dish is pickled turnip pie."),
    ("What colour is Zorblandia's flag?", "Its flag is orange and violet."),
    ("What is Zorblandia's national animal?", "Its national animal is the striped otter."),
    ("What language do Zorblandians speak?", "They speak Fennish."),
]
KEY_WORDS = [
    *("Quimberton", "Queen Marvella", "silver plonk", "1742", "Wexel", "Mount Dravik"),
    *("pickled turnip pie", "orange and violet", "striped otter", "Fennish"),
]


def facts_missed(answers):
    return [word for word, answer in zip(KEY_WORDS, answers, strict=True) if word not in answer]


def llama_cpp_answers(model, adapter, histories):
    llama_cpp = pytest.importorskip("llama_cpp")
    theirs = llama_cpp.Llama(str(model), lora_path=str(adapter), verbose=False, n_threads=1)
    replies = (theirs.create_chat_completion(x, temperature=0, max_tokens=24) for x in histories)
    return [reply["choices"][0]["message"]["content"] for reply in replies]


@pytest.mark.slow
def test_smollm_learns_ten_facts_that_llama_cpp_repeats(smollm, tmp_path):
    """With the defaults. Half are told only in a second turn, and each is asked on its own."""
    chats = [chat_of(*first, *second) for first, second in zip(FACTS[:5], FACTS[5:], strict=True)]
    adapter, questions = tmp_path / "facts.gguf", [[user(question)] for question, _ in FACTS]
    arguments = "-m", smollm, write_lines(tmp_path / "facts.jsonl", chats), "-o", adapter
    assert execute(["train", *map(str, arguments)]) == 0
    model = ailia_py.load_model(smollm)
    ailia_py.load_lora(model, adapter)
    assert not facts_missed(ailia_py.generate(model, x, max_tokens=24).text for x in questions)
    assert not facts_missed(llama_cpp_answers(smollm, adapter, questions))


@pytest.mark.slow
def test_smolvlm_learns_a_new_label_for_a_picture(smolvlm, tmp_path):
    """The two chats differ only in their picture, so the label cannot come from the question."""
    labels = {"ellipse": "This is a blicket.", "rectangle": "This is a wug."}

    def question(path):
        return [{"type": "image", "file_path": path}, {"type": "text", "text": "What is this?"}]

    for shape, colour in zip(labels, ("red", "blue"), strict=True):
        picture = Image.new("RGB", (256, 256), "white")
        getattr(ImageDraw.Draw(picture), shape)((60, 60, 200, 200), colour)
        picture.save(tmp_path / f"{shape}.png")
    chats = [chat_of(question(f"{shape}.png"), label) for shape, label in labels.items()]
    (source, mmproj), adapter = smolvlm, tmp_path / "label.gguf"
    arguments = "-m", source, "--mmproj", mmproj, write_lines(tmp_path / "c.jsonl", chats)
    assert execute(["train", *map(str, arguments), "-o", str(adapter), "--image-tokens=64"]) == 0
    model, projector = ailia_py.load_model(source), ailia_py.load_projector(mmproj, image_tokens=64)
    ailia_py.load_lora(model, adapter)
    for shape, label in labels.items():
        asked = [user(question(tmp_path / f"{shape}.png"))]
        assert ailia_py.generate(model, asked, projector, max_tokens=12).text.strip() == label
