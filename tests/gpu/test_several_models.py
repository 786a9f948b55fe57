"""Several models, and encoders, on the simulated accelerator."""

import numpy as np
from support import embedders, tiny
from support.groups import alone, bits, finish, open_group, submit

from outsize import LLM

GPU = {"device": "cuda", "placement": "gpu", "max_model_len": 100}


def test_models_divide_a_gpu_and_each_gives_its_own_bits(simulate, tiny_folder, save, tmp_path):
    simulate()
    folders = [tiny_folder, save(tiny.random_model("mixtral"))]
    folders.append(embedders.save_with_modules(tmp_path / "bert"))
    expected = [alone(folder, [([3, 4, 5],)], vram="9MiB", **GPU)[0] for folder in folders]
    with open_group(folders, vram="6MiB", **GPU) as group:
        assert sum(engine.runner.plan.gpu.vram for engine in group.members) <= 6 << 20
        requests = [submit(engine, [3, 4, 5]) for engine in group.members]
        finish(group)
    assert list(map(bits, requests)) == expected


def test_an_encoder_gives_what_the_cpu_does(simulate, tmp_path):
    simulate()
    folder = embedders.save_with_modules(tmp_path / "bert")
    with LLM(folder) as cpu, LLM(folder, device="cuda", vram="9MiB") as gpu:
        np.testing.assert_allclose(embedders.vectors(gpu), embedders.vectors(cpu), atol=5e-3)
