"""What a release offered still works the same way. More may be added."""

import json
from pathlib import Path

import pytest
from support.surface import surface

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("surface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_surface_is_kept(release):
    released, now = json.loads(release.read_text()), surface()
    released["LLM(kv_cache)"]["default"] = "None"  # Still f16, unless `dtype` is float32.
    for name, facts in released.items():
        assert name in now
        if (facts.get("takes"), now[name].get("takes")) == ("one", "several"):
            facts["takes"] = "several"
        if name == "outsize serve":  # It takes any number of models, in place of just one.
            facts["arguments"] = [["MODEL...", False, -1]]
        if " --" in name and "required" not in now[name]:  # Giving it still works.
            facts.pop("required", None)
        if "default" not in facts:  # --help may come to state one that it left unsaid.
            now[name].pop("default", None)
        assert now[name] == facts, name
    for name in now.keys() - released.keys():
        owner = name.rpartition("(" if name.endswith(")") else " ")[0]
        assert not (owner in released and now[name].get("required")), f"{name} breaks old calls"
