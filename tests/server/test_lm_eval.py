"""lm-eval's `local-completions`, given only the URL, against the model called as a module."""

import json

import pytest
import torch

from ailia_py import Engine, load_model
from support.serving import serving

pytestmark = pytest.mark.slow

STORY = "Mira keeps bees behind the old mill, and sells the honey on Saturdays. " * 12
QUESTIONS = [  # the first choice is right
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese", "東京"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom", "north", "in law"]),
    ("A spider has", ["eight legs", "two wings", "a shell", "no legs at all"]),
    ("The opposite of hot is", ["cold", "warm", "loud", "hotter"]),
    ("17 + 25 =", ["42", "32", "41", "1725"]),
    ("The largest planet is", ["Jupiter", "Mars", "the Moon", "Earth"]),
    ("Hamlet was written by", ["Shakespeare", "Dickens", "a committee", "Brontë"]),
    ("def square(x):\n    return", ["x * x", "x + x", "None", "square"]),
    ("<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nI say", ["yes.", "no.", "é."]),
    (f"{STORY}Mira sells", ["the honey on Saturdays.", "flour", "the mill", "her bees"]),
]


@pytest.fixture
def task(tmp_path, monkeypatch):
    """The folder of a task called `quiz`."""
    for name in "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE":
        monkeypatch.setenv(name, "1")
    pytest.importorskip("lm_eval.models.api_models", reason="needs lm-eval[api], the `eval` extra")
    lines = (json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS)
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))
    (folder := tmp_path / "tasks").mkdir()
    settings = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "quiz.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(settings))
    return folder


def library_backend(model):
    from lm_eval.api.model import TemplateLM

    class Library(TemplateLM):
        eot_token_id = model.tokenizer.eos_id
        loglikelihood_rolling = generate_until = None

        def tok_encode(self, string, **options):
            return model.tokenizer.encode(string)

        @torch.no_grad()
        def _loglikelihood_tokens(self, requests, **options):
            scores = []
            for _, context, choice in requests:
                rows = model(torch.tensor([context + choice]))[0, len(context) - 1 : -1]
                total = rows.log_softmax(1)[range(len(choice)), choice].sum().item()
                scores.append((total, rows.argmax(1).tolist() == choice))
            return scores

    return Library()


def evaluate(task, backend, **arguments):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(task), include_defaults=False)
    outcome = lm_eval.simple_evaluate(
        backend, arguments, tasks=["quiz"], task_manager=manager, bootstrap_iters=0
    )
    scores = [each for sample in outcome["samples"]["quiz"] for each in sample["filtered_resps"]]
    return outcome["results"]["quiz"], *zip(*scores, strict=True)


def test_a_multiple_choice_task_scores_as_through_the_library(task, smollm):
    model = load_model(smollm, "cpu", "float32")
    with serving(Engine(model, parallel=4)) as site:
        url = f"{site.url}/v1/completions"
        metrics, totals, greedy = evaluate(task, "local-completions", base_url=url, batch_size=4)
    own_metrics, own_totals, own_greedy = evaluate(task, library_backend(model))
    largest = max(abs(a - b) for a, b in zip(totals, own_totals, strict=True))
    print(f"{len(totals)} choices; {metrics}; largest difference in log-likelihood: {largest:.2g}")
    assert (metrics, greedy) == (own_metrics, own_greedy)
    assert largest < 1e-3
    assert metrics["acc,none"] > 0.5 and any(greedy)
