"""The page, in a real browser."""

import os
import re
import shutil
import signal

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.support.server import Server, wait_for

HOSTILE = "<img src=x onerror=\"document.title='run'\"> " * 4


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs the packages chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, url):
        self.browser, self.run = browser, browser.execute_script
        browser.get(url)
        self["clear"].click()

    def __getitem__(self, name):
        return self.browser.find_element(By.ID, name)

    def text(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent).join('')",
            selector,
        )

    def ask(self, text):
        self.run("arguments[0].value = arguments[1]", self["question"], text)
        self["question"].send_keys("\n")

    def wait(self):
        wait_for(self["send"].is_enabled)

    @property
    def shows_the_end(self):
        hidden = "const c = arguments[0]; return c.scrollHeight - c.scrollTop - c.clientHeight"
        return self.run(hidden, self["chat"]) < 8

    @property
    def history(self):
        return [message["content"] for message in self.run("return messages")]


@pytest.fixture
def page(browser, server):
    return Page(browser, server.url)


def test_a_chat_with_live_figures_in_which_the_models_words_stay_text(browser, page, server):
    text = page.text
    server.order(f"say {HOSTILE}")
    page.ask("<b>Hello</b>")
    wait_for(lambda: text(".assistant") == HOSTILE and page["send"].is_enabled())
    assert (text(".user"), browser.title) == ("<b>Hello</b>", "edgespec")
    assert browser.find_elements(By.CSS_SELECTOR, "#chat img, #chat b") == []
    assert 0 < len(text(".assistant mark")) < len(HOSTILE)
    assert float(text("#speed")) > 0
    wait_for(lambda: (text("#power"), text("#temperature")) == ("6.8 W", "48.5 °C"))
    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert all(address.startswith(server.url) for address in fetched)
    assert not re.search(r"https?://", server.http.get("/").text)
    assert not page["key"].is_displayed()

    browser.refresh()
    assert (text(".user"), text(".assistant")) == ("<b>Hello</b>", HOSTILE)
    assert browser.find_elements(By.CSS_SELECTOR, "#chat img, #chat b") == []
    page["clear"].click()
    browser.refresh()
    assert text("#chat") == ""


def test_only_stop_stops_an_answer_and_the_turn_stays(page, server):
    server.order("slow")
    page["question"].send_keys("def f():", Keys.SHIFT, "\n", Keys.NULL, "  pass")
    webdriver.ActionChains(page.browser).double_click(page["send"]).perform()
    wait_for(lambda: page.text(".assistant"))
    page.ask("Next")
    assert (page["send"].is_enabled(), page["question"].get_property("value")) == (False, "Next")
    page["stop"].click()
    page.wait()
    wait_for(lambda: server.records[-1]["finish_reason"] == "cancelled")
    assert page.history == ["def f():\n  pass", page.text(".assistant")]
    assert page.text(".notice") == "Stopped."


def test_a_refused_paste_spoils_nothing_and_a_cut_answer_says_so(page):
    page.ask("museum " * 30_000)
    wait_for(lambda: "context of 700" in page.text(".error"))
    assert (page["question"].get_property("value"), page.history) == ("", [])
    assert page.browser.find_element(By.CLASS_NAME, "user").size["height"] < 300
    assert page.shows_the_end
    page.ask("Hi")
    wait_for(lambda: "cut off" in page.text(".notice"))


def test_a_long_chat_drops_its_oldest_turns_and_says_so(page, server):
    server.order("say Yes.")
    for turn in range(5):
        page.ask(f"{turn} " + "q " * 70)
        wait_for(lambda t=turn: page.history[-2:-1] == [f"{t} " + "q " * 69 + "q"])
    dropped = sum(map(int, re.findall(r"the (\d+) oldest messages", page.text(".notice"))))
    assert (len(page.history), page.text(".error")) == (10 - dropped, "")
    assert dropped > 0


def test_the_end_stays_in_view_unless_the_reader_has_scrolled_up(page, server):
    server.order("hold")
    page.run("for (let i = 0; i < 99; i++) add($('chat'), 'p', '', 'earlier')")
    page.ask("Hi")
    assert page.shows_the_end
    wait_for(lambda: page.run("return scrolledTo"))
    page.run("$('chat').scrollTop = 0")
    wait_for(lambda: not page.run("return scrolledTo"))
    server.order("say Hello")
    page.wait()
    assert (page.text(".assistant"), page.run("return $('chat').scrollTop")) == ("Hello", 0)


@pytest.mark.exhaustive
def test_a_key_is_asked_for_at_once_and_a_lost_server_is_named(browser, bundle, tmp_path):
    with Server(tmp_path, bundle, order="say Hello", env={"EDGESPEC_API_KEY": "secret"}) as server:
        browser.get(server.url)
        wait_for(lambda: browser.switch_to.active_element.get_attribute("id") == "key")
        page = Page(browser, server.url)
        wait_for(page["key"].is_displayed)
        page["key"].send_keys("secret\n")
        assert browser.switch_to.active_element.get_attribute("id") == "question"
        page.ask("Hi")
        wait_for(lambda: page.history == ["Hi", "Hello"])
        server.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: page.text("#status") == "not responding")
    wait_for(lambda: page.text("#status") == "not reachable")
    page.ask("Again")
    wait_for(lambda: "cannot be reached" in page.text(".error"))
    assert page["question"].get_property("value") == "Again"
