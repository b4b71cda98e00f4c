"""The page, in a real browser."""

import os
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.server import wait_for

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


def test_a_chat_with_live_figures_in_which_the_models_words_stay_text(browser, server):
    def text(selector):
        return "".join(
            e.get_attribute("textContent") for e in browser.find_elements(By.CSS_SELECTOR, selector)
        )

    server.order(f"say {HOSTILE}")
    browser.get(server.url)
    browser.find_element(By.ID, "question").send_keys("<b>Hello</b>\n")
    wait_for(lambda: text(".assistant") == HOSTILE and text("#send") == "Send")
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

    server.order("slow")
    browser.find_element(By.ID, "clear").click()
    browser.find_element(By.ID, "question").send_keys("More\n")
    wait_for(lambda: text(".assistant"))
    browser.find_element(By.ID, "send").click()
    wait_for(lambda: server.records[-1]["finish_reason"] == "cancelled")

    browser.execute_script("document.getElementById('question').value = 'museum '.repeat(900)")
    browser.find_element(By.ID, "send").click()
    wait_for(lambda: "context of 700" in text(".error"))
