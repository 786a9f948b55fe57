"""A model larger than RAM, against the drive's limit and against llama.cpp.

The model is a real one with its layers repeated. Each engine's copy is deleted after its turn.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import gguf

from benchmarks import setting
from benchmarks.budget import watching
from benchmarks.llama_cpp import LlamaCpp
from outsize.checkpoint.source import SINGLE_SHARD, Source
from outsize.engine.engine import Engine
from outsize.measuring import speed
from outsize.planning.probe import probe_drive
from outsize.runtime.loading import pack
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.options import Options
from outsize.system.sizes import GIB, format_size, parse_size

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def repeated(names: Iterable[str], layers: int) -> Iterator[tuple[str, str]]:
    """Each tensor of the deeper model, layer by layer, and the one whose values it has."""
    by_layer: dict[int, list[str]] = {}
    for name in names:
        if number := _LAYER.search(name):
            by_layer.setdefault(int(number[0]), []).append(name)
        else:
            yield name, name
    for layer in range(layers):
        for name in by_layer[layer % len(by_layer)]:
            yield _LAYER.sub(str(layer), name), name


def write_checkpoint(original: Path, folder: Path, layers: int) -> None:
    """Repeated layers share their bytes in this file. Packing gives each its own."""
    for path in Source("", original).side_files():
        shutil.copyfile(path, folder / path.name)
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    with (original / SINGLE_SHARD).open("rb") as source, (folder / SINGLE_SHARD).open("wb") as out:
        entries = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        header = json.dumps({new: entries[old] for new, old in repeated(entries, layers)}).encode()
        out.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(source, out)


def write_gguf(original: Path, path: Path, layers: int) -> None:
    reader = gguf.GGUFReader(original)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = layers if name.endswith(".block_count") else field.contents()
            writer.add_key_value(name, value, *field.types)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    for new, old in repeated(tensors, layers):
        writer.add_tensor(new, tensors[old].data, raw_dtype=tensors[old].tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_ours(folder: Path, ram: int, tokens: int) -> float:
    options = Options.parse(
        ram=ram, cache_dir=folder / "cache", speculation="off", compression="off"
    )
    path = pack(ModelFiles(str(folder), options)) / "weights.outsize"
    os.sync()
    with watching(os.getpid()) as marks, closing(Engine.open(str(folder), options)) as engine:
        before = probe_drive(path, seconds=1).bytes_per_second
        seconds = 1 / speed.decode(engine, 1, 1, tokens)
        weights = engine.runner.plan.weights
    after = probe_drive(path, seconds=1).bytes_per_second
    floor, peak = (weights - (ram - GIB)) / max(before, after), sum(marks.values())
    print(
        f"Weights: {weights / 1e9:.2f} GB. Drive: {before / 1e9:.2f}, then {after / 1e9:.2f} GB/s"
    )
    print(f"Peak memory: {format_size(peak)}; within the budget: {setting.verdict(peak < ram)}")
    print(
        f"A token: {seconds:.2f} s, {seconds / floor:.2f}x the floor of {floor:.2f} s; "
        f"target at most 1.2x: {setting.verdict(seconds <= 1.2 * floor)}",
        flush=True,
    )
    return 1 / seconds


def main() -> None:
    parser = setting.parser(__doc__)
    parser.add_argument("--layers", type=int, default=216)
    parser.add_argument("--ram", default="20GiB")
    parser.add_argument("--tokens", type=int, default=6)
    arguments = parser.parse_args()
    setting.print_machine()
    peer = LlamaCpp(arguments.work)
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        write_checkpoint(setting.checkpoint(arguments.model), Path(scratch), arguments.layers)
        own = measure_ours(Path(scratch), parse_size(arguments.ram, "--ram"), arguments.tokens)
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        path = Path(scratch) / "deep.gguf"
        write_gguf(peer.gguf(arguments.model, "BF16"), path, arguments.layers)
        os.sync()
        other = max(
            peer.on(path, fa, repack=False).decode(1, 1, arguments.tokens) for fa in ("on", "off")
        )
    print(
        f"Decode: {own:.3f} tokens/s against {other:.3f}, {own / other:.2f}x; "
        f"target 3x: {setting.verdict(own >= 3 * other)}"
    )


if __name__ == "__main__":
    main()
