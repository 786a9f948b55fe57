"""Fine-tuning on rows with images, against `transformers` and PEFT."""

import json
import re
from unittest import mock

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import ranked, tuning, vision
from support.driving import greedy
from support.images import asking, their_inputs
from support.marks import thorough
from support.vision import picture
from transformers import AutoModelForImageTextToText

import outsize
from outsize import LLM, OutsizeError
from outsize.checkpoint.multimodal import text_name
from outsize.memory.weight import Role, Weight
from outsize.runtime.tower_runner import TowerRunner
from outsize.training.opening import first_factor

PICTURES = picture(50, 37, 1), picture(21, 60, 2), picture(33, 33, 3)
CHATS = [
    [asking(PICTURES[0], "What is it?"), asking("A cloud.", role="assistant")],
    [asking("Say no."), asking("No.", role="assistant")],
    [
        asking("This ", PICTURES[1], " first."),
        asking("Tall.", role="assistant"),
        asking(PICTURES[2], PICTURES[0], "And?"),
        asking("Square, and wide.", role="assistant"),
    ],
]
ROWS = [{"messages": chat} for chat in CHATS]
ONE_STEP = {"batch_size": 3, "max_steps": 1, "lr": 1e-2, "kv_cache": "f32", "shuffle": False}
LORA = {"lora_rank": 3, "lora_alpha": 5}


def their_loss(model, family):
    def length(turns, **options):
        return their_inputs(family, turns, **options)["input_ids"].numel()

    total = count = 0
    for chat in CHATS:
        inputs = their_inputs(family, chat, add_generation_prompt=False)
        ids, logits = inputs["input_ids"][0], model(**inputs).logits[0]
        for place in range(1, len(chat), 2):
            start = length(chat[:place])
            end = length(chat[: place + 1], add_generation_prompt=False) - 1
            total -= (
                logits[start - 1 : end - 1].log_softmax(-1).gather(1, ids[start:end, None]).sum()
            )
            count += end - start
    return total / count


def own_name(name):
    _, peft, rest = name.replace(".default", "").rpartition("base_model.model.")
    return peft + text_name(rest)


def with_adapter(model):
    targets = r"model\.(language|text)_model\.layers\..*proj(_\w+)?"
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    for name, values in model.named_parameters():
        if "lora_A" in name:
            weight = Weight(own_name(name), values.shape, Role.PROJECTION, None, 0)
            values.data.copy_(torch.from_numpy(first_factor(weight, 0)))
    return model


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gemma3", {}),
        ("qwen3_5", LORA),
        *(thorough(family, {}) for family in ("idefics3", "qwen3_5", "gemma4", "qwen4_exp")),
        *(thorough(family, LORA) for family in ("idefics3", "gemma3")),
    ],
    ids=lambda value: value if isinstance(value, str) else "lora" if value else "full",
)
def test_gradients_and_a_result_that_still_takes_images(family, lora, call, tmp_path, out):
    model = vision.tiny_vlm(folder := tmp_path / "model", family)
    model = with_adapter(model) if lora else model
    (loss := their_loss(model, family)).backward()
    ours = tuning.train_noting_gradients(folder, ROWS, out, **ONE_STEP | lora)
    theirs = {
        own_name(n): 0 * x.data if x.grad is None else x.grad for n, x in model.named_parameters()
    }
    assert tuning.metrics(out)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    ours = {name: x for name, x in ours.items() if not re.search(r"\.shard_|\.experts\.\d", name)}
    assert len(ours) > 20  # Those others are parts of tensors there.
    scale = max(float(theirs[name].abs().max()) for name in ours)
    for name, gradient in ours.items():
        limit = 2e-4 * float(theirs[name].abs().max()) + 1e-6 * scale
        torch.testing.assert_close(gradient, theirs[name], rtol=0, atol=limit, msg=name)

    tuned = AutoModelForImageTextToText.from_pretrained(folder if lora else out)
    tuned = PeftModel.from_pretrained(tuned, out) if lora else tuned
    with torch.no_grad():
        assert their_loss(tuned, family) < loss - 0.1
        expected = tuned(**their_inputs(family, CHATS[0][:1])).logits[0, -1].log_softmax(-1).max()
    results = [out]
    if lora:
        assert not call("merge", out, "--out", tmp_path / "merged").code
        results.append(tmp_path / "merged")
    for result in results:
        with LLM(result, kv_cache="f32") as llm:
            (output,) = llm.chat(CHATS[0][:1], greedy(1))[0].outputs
        assert output.cumulative_logprob == pytest.approx(expected.item(), abs=2e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    vision.tiny_vlm(folder := tmp_path_factory.mktemp("model"), "idefics3")
    return folder


@pytest.mark.thorough
def test_the_shapes_of_data_sets(folder, tmp_path):
    (data := tmp_path / "data").joinpath("pictures").mkdir(parents=True)
    (data / "sets").mkdir()
    names = [f"pictures/{number}.png" for number in range(2)]
    for name, image in zip(names, PICTURES, strict=False):
        image.save(data / name)
    reply = {"role": "assistant", "content": "Clouds."}
    slot, question = {"type": "image", "text": None}, {"type": "text", "text": "What?"}
    tagged = [{"role": "user", "content": "<image><image>What?"}, reply]
    in_parts = [
        {"role": "user", "content": [slot, slot, question]},
        asking("Clouds.", role="assistant"),
    ]
    indexed = [slot | {"index": 1}, slot | {"index": 0}, question | {"index": None}]
    hub = datasets.Dataset.from_list([{"messages": in_parts, "images": list(PICTURES[:2])}])
    hub.to_parquet(data / "hub.parquet")
    (data / "sets/demo.json").write_text(json.dumps([{"talk": tagged, "photos": names}]))
    entry = {"file_name": "sets/demo.json", "formatting": "sharegpt"}
    entry["columns"] = {"messages": "talk", "images": "photos"}
    entry["tags"] = {
        "role_tag": "role",
        "content_tag": "content",
        "user_tag": "user",
        "assistant_tag": "assistant",
    }
    (data / "dataset_info.json").write_text(json.dumps({"demo": entry}))
    (data / "table.csv").write_text(f'user,assistant,images\nWhat?,Clouds.,"{names}"\n')
    shapes = [
        {"prompt": [{"role": "user", "content": "What?"}], "completion": [reply], "images": names},
        {"messages": [{"role": "user", "content": indexed}, reply], "images": names[::-1]},
        {
            "instruction": "<image><image>What?",
            "output": "Clouds.",
            "images": [x.replace("/", "\\") for x in names],
        },
        {
            "conversations": [
                {"from": "human", "value": "What?", "images": names},
                {"from": "gpt", "value": "Clouds."},
            ]
        },
    ]
    files = [tuning.write_jsonl(data / f"{n}.jsonl", [row]) for n, row in enumerate(shapes)]
    inline = [{"messages": [asking(*PICTURES[:2], "What?"), reply]}]
    losses = set()
    for number, given in enumerate(
        [inline, hub, data / "hub.parquet", data, data / "table.csv", *files]
    ):
        out = outsize.train(folder, given, tmp_path / str(number), **ONE_STEP | LORA)
        losses.add(tuning.metrics(out)[0]["loss"])
    assert len(losses) == 1

    PICTURES[2].save(data / names[0])
    with pytest.raises(OutsizeError, match="holds another run"):
        outsize.train(folder, files[-1], out, **ONE_STEP | LORA)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"user": "<image>", "assistant": "b", "images": list(PICTURES)}, "3 images, but .* for 1"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, CHATS[0][1]]}, "0 images"),
        ({"user": "a", "assistant": "b", "image": "none.png"}, "row 1: Cannot read the image"),
        ({"user": "a", "assistant": "b", "image": b"GIF89a"}, "damaged"),
        ({"user": "a", "assistant": "<image>", "image": PICTURES[0]}, "role assistant"),
        ({"prompt": "a", "completion": "b", "image": PICTURES[0]}, "only a chat can show"),
        ({"user": "a", "assistant": "b", "videos": ["a.mp4"]}, "only text and images"),
    ],
    ids=range(7),
)
def test_rows_that_are_refused(row, complaint, folder, out):
    with pytest.raises(OutsizeError, match=complaint):
        outsize.train(folder, [row], out)


@pytest.mark.thorough
@pytest.mark.usefixtures("miniature")
def test_the_same_bits_in_the_smallest_budget_and_each_image_encoded_once(folder, tmp_path):
    options = ONE_STEP | LORA | {"batch_size": 2, "max_steps": 4, "eval_data": ROWS[:1]}
    least = tuning.smallest_budget(folder, ROWS, tmp_path / "none", **options)
    with mock.patch.object(
        TowerRunner, "encode", autospec=True, side_effect=TowerRunner.encode
    ) as encode:
        expected = tuning.signature(outsize.train(folder, ROWS, tmp_path / "ample", **options))
    assert encode.call_count == len(PICTURES)
    tight = outsize.train(folder, ROWS, tmp_path / "tight", ram=least, **options)
    assert tuning.signature(tight) == expected


@pytest.mark.thorough
def test_ranks_share_out_the_images(folder, tmp_path, out):
    options = ONE_STEP | LORA | {"max_steps": 2}
    expected = tuning.metrics(outsize.train(folder, ROWS, tmp_path / "alone", **options))
    ranked.succeed(
        ranked.learn, *[("train", (folder, ROWS, out), options | {"parallel": "data"})] * 2
    )
    losses = [[step["loss"] for step in steps] for steps in (tuning.metrics(out), expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
