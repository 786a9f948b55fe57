import json
import random

import pytest


@pytest.mark.thorough
def test_lm_eval_scores_as_it_does_through_transformers(server, folder, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(["sky", "blue", "why", "fox", "語"], k=count))

    rows = [
        {"text": words(9), "endings": [words(2) for _ in range(4)], "label": 0} for _ in range(24)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(model, /, **arguments):
        results = lm_eval.simple_evaluate(
            model,
            {"add_bos_token": True, **arguments},
            tasks=[dict(task)],
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            batch_size=4,
        )
        scores = [
            r[0] for sample in results["samples"]["endings"] for r in sample["filtered_resps"]
        ]
        return results["results"]["endings"]["acc,none"], scores

    accuracy, scores = evaluate("hf", pretrained=str(folder), dtype="float32")
    api = {"base_url": f"{server.url}/v1/completions", "tokenizer_backend": "huggingface"}
    served = evaluate("local-completions", model="tiny", tokenizer=str(folder), **api)
    assert served == (accuracy, pytest.approx(scores, abs=1e-3))
    assert len(scores) == 96
