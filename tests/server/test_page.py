"""The page at `/`, in Chromium. With $OUTSIZE_SCREENSHOTS, pictures of it go into that folder."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import embedders, images, templates, tiny, vision

from benchmarks.server import Server

pytestmark = pytest.mark.thorough
KEY, NAME = "sesame", "<img src=x onerror=alert(1)>"
HOSTILE = [
    "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>",
    "<svg onload=alert(1)><iframe srcdoc='<b>'></iframe><style>body{display:none}</style>",
    "[click](javascript:alert(1)) <a href='data:text/html,x'>a</a> &lt;b&gt;",
]
REPLY = f"""<b>Hm.</b></think># Title

{HOSTILE[0]}

Some **bold *and* `code`**, snake_case_name, 2 * 3 * 4, ![cat](https://example.invalid/cat.png)

1. {HOSTILE[1]}
2. Two
   - Inner

| A | B |
|---|---|
| {HOSTILE[2]} | 2 |

```html
<b>kept</b>
```
> The end.</s>"""
# The first model says what the test has left beside it, slowly if it is long.
RECITING = """
import pathlib, sys, time
from outsize.cli.app import main
from outsize.engine import sampler
from transformers import AutoTokenizer

folder, own = pathlib.Path(sys.argv[2]), sampler.next_token
script = AutoTokenizer.from_pretrained(folder).encode((folder / "reply.txt").read_text())[1:]

def recite(cpu, choice, row):
    time.sleep(0.004)
    return own(cpu, choice, row) if choice.request.images else script[len(choice.output.token_ids)]

sampler.next_token = recite
main()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    folder = tiny.save(tiny.random_model(max_position_embeddings=4000), root / "chat")
    (tokenizer := tiny.tokenizer()).add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = templates.HERMES.replace("enable_thinking", "true")
    tokenizer.save_pretrained(folder)
    (folder / "reply.txt").write_text(REPLY)
    vision.tiny_vlm(root / "sighted", "qwen3_5", text={"max_position_embeddings": 200})
    models = folder, root / "sighted", embedders.save_with_modules(root / "embedder")
    options = "--api-key", KEY, "--served-model-name", NAME, "--cache-dir", root / "cache"
    with Server(*models, *options, command=[sys.executable, "-c", RECITING]) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.fail("These tests need Debian's chromium.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, site):
    """Once the key has been typed. It must load nothing from elsewhere, and raise no error."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda x: x.url.startswith((site.url, "data:")) or faults.append(x.url))
    page.goto(site.url)
    for key, shown in ("wrong", "#key"), (KEY, "#wrong"):
        page.wait_for_selector(shown)
        page.keyboard.type(f"{key}\n")
    page.wait_for_selector(".model", state="attached")
    yield page
    page.close()
    assert faults == []


def ask(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    page.wait_for_selector("article:last-child[aria-busy=false]")


def keep_picture(page, name):
    if folder := os.environ.get("OUTSIZE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_a_reply_full_of_html_stays_text(page):
    assert page.locator("#model option").all_inner_texts()[0] == NAME
    assert page.locator("#model option").count() == 2
    ask(page, HOSTILE[0])
    answer = page.locator(".answer")
    keep_picture(page, "html")
    assert all(text in answer.inner_text() for text in (*HOSTILE, "snake_case_name, 2 * 3 * 4"))
    assert page.locator("article.user").inner_text() == HOSTILE[0]
    tags = set(answer.locator("*").evaluate_all("all => all.map(each => each.localName)"))
    assert tags == {*"h2 p strong em code a ol ul li table tr th td pre blockquote".split()}  # noqa: SIM905
    assert answer.locator("a").get_attribute("href") == "https://example.invalid/cat.png"
    assert answer.locator("ol ul").inner_text() == "Inner"
    assert answer.locator("pre").inner_text() == "<b>kept</b>"
    assert page.evaluate("window.ran") is None
    assert "tokens/s" in page.locator("footer").inner_text()
    assert not page.locator("details > div").is_visible()
    page.locator("summary").press("Enter")
    assert page.locator("details > div").inner_text() == "<b>Hm.</b>"


def test_the_keyboard_stops_a_stream_and_the_memory_is_live(page):
    page.keyboard.type("Hello\n")
    page.wait_for_selector(".model.busy >> text=Limited by")
    page.wait_for_selector(".answer h2")
    page.keyboard.press("Escape")
    page.wait_for_selector("footer >> text=stopped")
    assert "The end." not in page.locator(".answer").inner_text()
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type("More\n")
    assert [x["role"] for x in sent.value.post_data_json["messages"]] == [
        "user",
        "assistant",
        "user",
    ]
    while page.evaluate("document.activeElement.id") != "clear":
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert page.locator("article").count() == 0


def test_pictures_and_errors(page):
    assert not page.locator("#attach").is_visible()
    page.select_option("#model", index=1)
    with page.expect_file_chooser() as chooser:
        page.locator("#attach").press("Enter")
    data = images.saved(vision.picture(90, 60))
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": data})
    page.wait_for_selector("#pictures img")
    with page.expect_response("**/chat/completions") as answered:
        ask(page, "What is it?")
    assert answered.value.ok
    assert page.locator("article.user img").evaluate("each => each.naturalWidth") == 90
    page.fill("#text", "long " * 200)
    ask(page, "!")
    assert "maximum context length" in page.locator(".error").inner_text()
    assert page.input_value("#text").endswith("long !")


def test_a_phones_width(page):
    page.set_viewport_size({"width": 360, "height": 720})
    ask(page, "Hello")
    for name, shown, hidden in ("phone", "#text", "#memory"), ("phone-memory", "#memory", "#text"):
        keep_picture(page, name)
        assert (page.is_visible(shown), page.is_visible(hidden)) == (True, False)
        assert page.evaluate("[document.body, log].every(x => x.scrollWidth <= 360)")
        page.click("#toggle")


def test_markdown_takes_linear_time_and_never_fails(page):
    script = """async (texts) => {
        const { render } = await import("./page/markdown.js");
        const started = performance.now();
        texts.forEach(render);
        return performance.now() - started;
    }"""
    pieces = "*a ", "**", "[", "`", "> ", "- ", "_a", "|-\n", "1. a\n ", " ", "~~a", "[a](http://"
    assert page.evaluate(script, [piece * 30_000 for piece in pieces]) < 20_000
