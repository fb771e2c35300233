"""The chat page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.photos import file_of, said
from support.vision import photo

from treadle import Sampling

CHAT = "**/v1/chat/completions"
MARKDOWN = """\
# Looms
Some **bold *and* strong**, `a < b`, snake_case_name and [a link](https://pages.test/a_(b)).

3. third
   - inner
4. fourth

> quoted

| a | b |
|---|---|
| 1 | 2 |

```python
if a < b:
    print("**")
```
<img src=x onerror="document.title='hit'"><script>document.title='hit'</script>
[click](javascript:alert(1)) ![picture](https://pages.test/p.png)"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """The page may raise no error, break none of its own rules, and ask nothing of others."""
    faults = []

    def visit(server):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.route(lambda url: not url.startswith(server.url), lambda route: faults.append(route))
        page.goto(server.url)
        return page

    with browser.new_context(viewport={"width": 360, "height": 640}) as context:
        yield visit
    assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def configure(page, **fields):
    page.get_by_role("button", name="Settings").press("Enter")
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Done").press("Enter")


def adding(page, fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def test_a_chat_by_keyboard_follows_the_settings(visit, server, llm):
    def expect_reply(messages, seed):
        text = llm.chat(messages, Sampling(seed=seed, top_k=5), max_tokens=6).text
        expect(page.locator(".answer").last).to_have_text(text)
        expect(page.locator(".speed").last).to_have_text(re.compile(r"6 tokens · [\d.]+ tokens/s"))
        return {"role": "assistant", "content": text}

    page = visit(server)
    expect(page.get_by_label("Message")).to_be_focused()
    configure(page, system="Be brief.", seed=1, top_k=5, max_tokens=6)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<b>Hi"}]
    say(page, "<b>Hi")
    expect_reply(messages, seed=1)
    configure(page, seed=2)
    page.get_by_role("button", name="Regenerate").press("Enter")
    messages += [expect_reply(messages, seed=2), {"role": "user", "content": "More"}]
    say(page, "More")
    expect_reply(messages, seed=2)
    expect(page.locator(".user")).to_have_text(["<b>Hi", "More"])
    page.get_by_role("button", name="New chat").press("Enter")
    say(page, "More")
    expect_reply([messages[0], messages[-1]], seed=2)


def test_markdown_is_rendered_and_html_is_not(visit, server):
    page = visit(server)
    adding(page, {"regex": "".join(f"\\x{ord(each):02x}" for each in MARKDOWN)})
    say(page, "Show me")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    texts = {
        "h2": ["Looms"],
        "strong": ["bold and strong"],
        "em": ["and"],
        "p code": ["a < b"],
        "ol[start='3'] > li > p": ["third", "fourth"],
        "ol ul li": ["inner"],
        "blockquote": ["quoted"],
        "td": ["1", "2"],
        "pre": ['if a < b:\n    print("**")'],
        "a": ["a link", "picture"],
        "a[href='https://pages.test/a_(b)']": ["a link"],
        "img, script": [],
    }
    answer = page.locator(".answer")
    assert {each: answer.locator(each).all_text_contents() for each in texts} == texts
    expect(answer).to_contain_text("<script>document.title='hit'</script>")
    assert page.title() == "treadle"
    assert page.evaluate("scroller.scrollWidth <= 360 && document.body.scrollWidth <= 360")


def test_reasoning_is_shown_apart(visit, server, thinking):
    page = visit(server)
    adding(page, thinking)
    say(page, "Think")
    expect(page.locator(".answer")).to_have_text("Yes")
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("Well")).to_be_visible()


def test_stopping_keeps_the_text_and_frees_the_server(visit, narrow_server):
    page = visit(narrow_server)
    adding(page, {"ignore_eos": True})
    say(page, "Go on")
    expect(page.locator(".answer")).not_to_be_empty()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_have_text("Stopped")
    narrow_server.wait_for_sequences(running=0)
    expect(page.locator(".answer")).not_to_be_empty()


def test_a_refused_message_comes_back_to_be_sent_again(visit, keyed_server):
    page = visit(keyed_server)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    configure(page, key="sesame", max_tokens=2)
    expect(page.locator("#model-name")).to_have_text("tiny")
    say(page, "1" * 1000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.get_by_label("Message")).to_have_value("1" * 1000)
    say(page, "1")
    expect(page.locator(".speed")).to_contain_text("2 tokens")


def test_a_second_model_is_chosen_and_answers_after_keep_alives(
    visit, serving, model_folder, tmp_path
):
    (other := tmp_path / "other").symlink_to(model_folder)
    prelude = "from treadle.server import responding; responding.MAX_SILENCE = 0.01"
    with serving("-m", other, "--length", 1000, prelude=prelude) as server:
        page = visit(server)
        expect(page.locator("#model-name")).to_have_text("tiny")
        page.get_by_role("button", name="Settings").press("Enter")
        page.locator("[name=model]").select_option("other")
        page.get_by_role("button", name="Done").press("Enter")
        expect(page.locator("#model-name")).to_have_text("other")
        adding(page, {"regex": "Yes"})
        say(page, "Well?")
        expect(page.locator(".speed")).to_contain_text("tokens/s")
        expect(page.locator(".answer")).to_have_text("Yes")
        assert server.metric("model_is_loaded", model="other")


def attach(page, name, data):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach images").click()
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": data})
    expect(page.get_by_alt_text(name)).to_be_visible()


def hand_over(page, event, name, data, kind="image/png"):
    """Paste or drop a file."""
    script = """([event, name, data, type]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(data)], name, { type }));
        const Kind = event === "paste" ? ClipboardEvent : DragEvent;
        message.dispatchEvent(new Kind(event, { bubbles: true, clipboardData: files, dataTransfer: files }));
    }"""  # noqa: E501
    page.evaluate(script, [event, name, list(data), kind])


def test_images_are_attached_pasted_and_dropped(visit, seeing_server, seeing_llm):
    files = {name: file_of(photo(30, 20, seed)) for seed, name in enumerate("abcd")}
    page = visit(seeing_server)
    adding(page, settings := {"regex": "[a-z]{12}", "temperature": 0})
    attach(page, "a", files["a"])
    for event, name in ("paste", "b"), ("drop", "c"), ("drop", "d"):
        hand_over(page, event, name, files[name])
        expect(page.get_by_alt_text(name)).to_have_js_property("naturalWidth", 30)
    hand_over(page, "drop", "notes.txt", b"", "text/plain")
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    page.get_by_role("button", name="Remove c").click()
    say(page, "What?")
    reply = seeing_llm.chat([said(*map(files.get, "abd"), "What?")], Sampling(**settings))
    expect(page.locator(".answer")).to_have_text(reply.text)
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    assert (page.locator(".user img").count(), page.locator("footer img").count()) == (3, 0)
    assert page.evaluate("scroller.scrollWidth <= 360 && document.body.scrollWidth <= 360")
    attach(page, "cut", files["a"][:300])
    say(page, "")
    expect(page.get_by_role("alert")).to_contain_text("image 4 is damaged")
    expect(page.locator("footer").get_by_alt_text("cut")).to_be_visible()
