"""The page in a real Chromium and a real Firefox. One file, so that each browser starts once."""

import base64
import io
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pypdf
import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.common.print_page_options import PrintOptions

from reports import run_format
from reports.page import write_report
from tests.support.browser import PHONE_SIZE_PX, Browser

FORMAT_1 = Path(__file__).parent / "format1"
MARKUP_NAME = "</script><img src=x onerror=alert(1)>$x$&t=9#"
REPLAYED_EPISODE = "s0/ahead/0"  # `good` succeeds after 4.5 s, and the others collide after 2 s
ROUTE_COLUMNS = {
    "route": [[0, 0, 0, 0], [1, 0, -1, 0], [0, 0, -3, 0]],
    "subgoal_indices": [1, None, 2, *[None] * 6],
    "obstacle_poses": [[step / 4, 0, -2, 0, 0, 3, 0, 0] for step in range(10)],  # one is upstairs
    "obstacle_shapes": [[0, 0, 0.25]] * 2,
}


def _add_recordings(trace):
    """Return `trace` with causes and last views. `good` stores only every third frame."""
    trace["goal_seen"] = int(trace["tier"] == "ahead")
    if trace["agent"] == "valueless":
        trace["values"] = None
    if trace["agent"] == "good" and trace["frames"]:
        trace["frames"] = trace["frames"][::3]
    if trace["outcome"] == "collision":
        trace["obstacle"] = "side" if trace["scene"] == "s0" else "in_view"
        trace["contact_point"] = [0.27, 0.3, -1]
        views = [np.full((16, 16, 3), 50 * step, np.uint8) for step in range(5)]
        goal, _, *last_views = map(run_format.encode_thumbnail, views)
        trace["goal_thumbnail"] = goal
        trace["last_views"] = [{"step": i, "view": view} for i, view in enumerate(last_views, 2)]
    return trace


@pytest.fixture(scope="module")
def report_directory(make_run, robot_run, tmp_path_factory):
    agents = {"good": [1, 1, 1, 0] * 25, "valueless": [0, 1] * 50, MARKUP_NAME: [0] * 100}
    controls, stress = [("good", "wrong_goal", [0] * 100)], [("good", "blur", 2, [0, 1])]
    run = make_run(agents, scenes=5, controls=controls, stress=stress)
    for path in run_format.list_trace_files(run):
        traces = run_format.read_trace_file(path).to_pylist()
        run_format.write_traces(path, [_add_recordings(trace) for trace in traces])
    route_run = make_run({"follower": [1]}, rows=ROUTE_COLUMNS, seed=1)
    directory = tmp_path_factory.mktemp("report")
    write_report([run, FORMAT_1, robot_run, route_run], directory)
    return directory


@pytest.fixture(scope="module")
def url(report_directory, tmp_path_factory):
    """The page's URL, in a directory without the report's other files."""
    directory = tmp_path_factory.mktemp("attachment")
    return Path(shutil.copy(report_directory / "report.html", directory)).as_uri()


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser_process(request, tmp_path_factory):
    browser = Browser(request.param, tmp_path_factory.mktemp("downloads"))
    yield browser
    browser.close_browser()


@pytest.fixture
def browser(browser_process, url):
    """The browser. The test fails if the page logs a message or requests another resource."""
    browser_process.messages.clear()
    browser_process.requested_urls.clear()
    yield browser_process
    assert browser_process.messages == []
    allowed_prefixes = url, "data:", "blob:"
    assert [u for u in browser_process.requested_urls if not u.startswith(allowed_prefixes)] == []


def _get_url_state(browser):
    parameters = parse_qs(urlsplit(browser.driver.current_url).fragment)
    return {key: value for key, (value,) in parameters.items()}


def _get_selected_texts(browser, selector):
    return browser.map_elements(selector, "element.selectedOptions[0].text")


def test_filters_show_counts_and_every_failure_shows_its_cause(browser, url):
    browser.open_page(url)
    assert browser.get_text("#count") == "300 of 300 results"
    for key, value in (("agent", "good"), ("tier", "turn"), ("outcome", "failure")):
        browser.select_option(f"#filter-{key}", value)
    assert browser.get_text("#count") == "15 of 300 results"
    option_texts = browser.map_elements(
        ":is(#filter-outcome, #filter-cause) option", "element.text"
    )
    assert option_texts == [
        *("all (50)", "any failure (15)", "success (35)", "collision (15)", "all (15)"),
        *("obstacle: in view (10)", "obstacle: to the side (5)"),
        *("goal never seen (15)", "goal seen (0)"),
    ]
    browser.select_option("#filter-cause", "side")
    browser.click_element("#result-1")
    assert browser.get_text("#name") == "s0/turn/35"
    assert browser.get_text(".panel .outcome") == "collision, to the side"
    assert browser.get_text(".description").endswith("The goal was never in view.")
    assert browser.get_texts(".images figcaption") == ["View at 2.0 s", "Goal image", "Last views"]
    images = ":is(.view, .goal, .last-views) img"
    browser.wait_until(lambda: browser.map_elements(images, "element.naturalWidth") == [16] * 5)
    assert len(set(browser.get_attributes(images, "src"))) == 4
    assert set(browser.get_attributes("#map .contact", "transform")) == {"translate(0.27 -1)"}
    assert browser.get_attributes("#map .reference", "points") == ["0.00,0.00 0.00,-3.00"]
    assert browser.get_text(".command").endswith("--replay=s0/turn/35")

    browser.click_element(".causes a[href$='filter_agent=valueless&cause=side']")
    browser.wait_until(lambda: browser.get_text("#count") == "10 of 300 results")


def test_url_restores_state_through_link_reload_and_back(browser, url):
    def get_visible_state():
        selects = "#filter-outcome, #agent, #compare"
        return browser.get_texts("#name, #clock, #count"), _get_selected_texts(browser, selects)

    browser.open_page(url)
    browser.select_option("#filter-outcome", "failure")
    browser.click_element("#list")
    browser.press_keys(Keys.END, Keys.ARROW_UP, Keys.ARROW_LEFT)
    browser.wait_until(lambda: _get_url_state(browser).get("t") == "1.5")
    expected_parameters = {"episode": "s4/turn/99", "agent": "good", "outcome": "failure"}
    assert _get_url_state(browser) == expected_parameters | {"t": "1.5"}
    earlier_state = get_visible_state()

    browser.click_element("#agent option:last-child")
    browser.select_option("#compare", "valueless")
    link, linked_state = browser.driver.current_url, get_visible_state()
    assert linked_state[1][1:] == [f"{MARKUP_NAME}: collision", "valueless: success"]
    browser.click_element("nav a[href='#method']")
    browser.reload_page()
    assert get_visible_state() == linked_state
    for _ in range(3):
        browser.driver.back()
    browser.wait_until(lambda: get_visible_state() == earlier_state)

    browser.open_page(link)
    assert get_visible_state() == linked_state
    assert browser.driver.switch_to.active_element.get_attribute("id") == "play"
    browser.open_page(f"{url}#episode=absent&t=x&speed=0")
    assert "episode absent, which this page does not list" in browser.get_text("#link-error")
    assert not browser.get_texts("#detail")
    paste_link = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
    senders_link = f"file:///home/sender/report.html#{urlsplit(link).fragment}"
    browser.driver.execute_script(paste_link, *browser.find_elements("#search"), senders_link)
    browser.wait_until(lambda: get_visible_state() == linked_state)


def test_downloads_work_without_other_files(browser, url, report_directory):
    def download_file(name):
        return browser.download_file(f"[data-download='{name}']", name)

    browser.open_page(url)
    for path in ("episodes.csv", "figures/stress-blur-setup1.pdf"):
        assert download_file(Path(path).name) == (report_directory / path).read_bytes()
    table = pd.read_csv(io.BytesIO(download_file("table-success-setup1.csv")))
    assert table.query("agent == 'good' and tier == 'all'")["success"].tolist() == [0.75]
    latex = download_file("table-success-setup1.tex").decode()
    assert r"\label{tab:success-setup1}" in latex and "n = 100" in latex
    svg = browser.download_file("#distance .downloads button", "s0-ahead-0-distance.svg")
    assert MARKUP_NAME in "".join(ElementTree.fromstring(svg).itertext())

    has_downloads = "!!element.closest('figure, details, section').querySelector('[data-download]')"
    selector = "section table, .curves svg, .outcome-bars"
    assert set(browser.map_elements(selector, has_downloads)) == {True}


def test_charts_and_images_state_what_they_show(browser, url):
    browser.open_page(f"{url}#episode={REPLAYED_EPISODE}&agent=valueless")
    assert browser.get_texts("#value .legend li") == ["■valuelessgives none"]
    assert not browser.find_elements("#value polyline")
    browser.select_option("#agent", "good")
    assert browser.get_attributes("#value polyline", "data-agent") == ["good"]

    assert "black" in browser.get_text(".future .placeholder")
    assert not browser.get_texts(".future img, .view .notice")
    browser.click_element("#name")
    browser.press_keys(*[Keys.ARROW_RIGHT] * 5)
    assert browser.get_texts("#clock, .view .notice, .images figcaption") == [
        *("2.5 s", "1.0 s behind the map", "View at 1.5 s", "Goal image"),
        *("Predicted at 1.5 s", "True future, rendered at the planned pose"),
    ]
    assert len(browser.find_elements("#map .view-pose")) == 1
    assert len(browser.find_elements(".overlay circle")) == 4
    assert browser.get_texts(".future :is(img, .placeholder)") == [""]
    assert browser.get_texts(".tiers dt")[:2] == ["ahead", "turn"]
    assert " real" not in " ".join(browser.get_texts("h2, .headline, #method + dl"))


def test_two_agents_play_on_one_clock(browser, url):
    def get_robot_positions():
        return [t.split(" rotate")[0] for t in browser.get_attributes("#map .robot", "transform")]

    browser.open_page(f"{url}#episode={REPLAYED_EPISODE}&agent=good&t=1")
    browser.select_option("#compare", "valueless")
    left, right = browser.map_elements(".panel .view", "element.getBoundingClientRect().toJSON()")
    assert left["top"] == right["top"] and left["right"] < right["left"]
    assert get_robot_positions() == ["translate(0 -0.5)"] * 2
    assert browser.get_texts("#distance .legend b") == ["2.50 m"] * 3
    assert browser.get_texts("#value .legend b") == ["0.25", "gives none"]
    browser.click_element("#paths label:last-child input")
    assert browser.get_attributes("#map .path", "data-agent") == ["good", "valueless"]

    # Each reading of the clock advances it by 50 ms, so the speed determines the frame count.
    browser.select_option("#speed", "16")
    browser.run_in_page("window.readCount = 0; performance.now = () => 50 * readCount++")
    browser.click_element("#play")
    browser.wait_until(lambda: browser.get_texts("#play, #clock") == ["Play", "4.5 s"])
    assert browser.driver.execute_script("return window.readCount") == 1 + 5
    assert get_robot_positions() == ["translate(0 -1)", "translate(0 -2.25)"]
    assert browser.get_texts(".view .notice") == ["Ended at 2.0 s"]
    assert browser.get_texts("#distance .legend b") == ["0.75 m", "2.00 m"]


def test_keyboard_reaches_player_and_empty_search_offers_reset(browser, url):
    def get_focused_id():
        return browser.driver.switch_to.active_element.get_attribute("id")

    browser.open_page(url)
    browser.press_keys(Keys.TAB, Keys.ENTER)
    browser.wait_until(lambda: get_focused_id() == "play")
    browser.find_elements("#search")[0].send_keys("zz")
    assert not browser.get_texts("#detail") and "Reset" in browser.get_text("#empty")
    browser.press_keys(Keys.TAB, Keys.ENTER)
    assert browser.get_text("#count") == "300 of 300 results" and get_focused_id() == "list"
    browser.press_keys(*[Keys.TAB] * 4)
    assert get_focused_id() == "play"


def test_slider_and_curves_fit_phone_screen(browser, url):
    browser.open_page(
        f"{url}#episode={REPLAYED_EPISODE}&agent=good&compare=valueless", PHONE_SIZE_PX
    )
    browser.driver.execute_script("document.getElementById('value').scrollIntoView(false)")
    boxes = browser.map_elements(
        "#time, #distance, #value", "element.getBoundingClientRect().toJSON()"
    )
    edges_px = [0, *(round(box[edge]) for box in boxes for edge in ("top", "bottom"))]
    assert edges_px == sorted(edges_px) and edges_px[-1] <= PHONE_SIZE_PX[1]
    assert browser.map_elements("html", "element.scrollWidth - element.clientWidth") == [0]


def test_printed_headings_stay_with_their_tables(browser, url):
    browser.open_page(url)
    options = PrintOptions()
    options.page_height = 14  # centimetres: short pages put breaks near more headings
    pdf = pypdf.PdfReader(io.BytesIO(base64.b64decode(browser.driver.print_page(options))))
    pages = ["".join(page.extract_text().split()) for page in pdf.pages]
    for heading, first_row_text in {
        "Arethegapsstatistically": "against",
        "Howepisodesended": "success|drift",
        "Gapsoverthecontrols": "against",
        "Metrics": "Latency",
    }.items():
        tails = [page.partition(heading)[2] for page in pages if heading in page]
        assert tails and all(re.search(first_row_text, tail) for tail in tails), heading


def test_stress_format_1_and_robot_episodes_open_with_names_as_text(browser, url):
    browser.open_page(url)
    assert MARKUP_NAME in browser.get_text("h1") and MARKUP_NAME in browser.get_text("#paths")
    assert not browser.find_elements("img[src=x]")
    browser.select_option("#filter-stress", "blur:2")
    assert browser.get_text("#count") == "2 of 2 results"
    assert browser.get_text("#about").startswith("Under stress: blur at 2.")
    browser.select_option("#setup", "2")
    assert "does not follow the clock" in browser.get_text(".animation")
    browser.select_option("#setup", "3")
    assert browser.get_texts("#odometry-key") and not browser.get_texts("#distance")
    assert "ended 4.00 m from the goal" in browser.get_text(".description")


def test_map_draws_route_subgoal_and_people(browser, url):
    browser.open_page(f"{url}#setup=4&episode={REPLAYED_EPISODE}&t=0.5")
    assert browser.get_attributes("#map .reference", "points") == [
        "0.00,0.00 1.00,-1.00 0.00,-3.00"
    ]
    assert browser.get_attributes("#map .subgoal", "cy") == ["-1"]
    assert browser.get_attributes("#map .obstacle", "visibility") == ["visible", "hidden"]
    browser.press_keys(Keys.ARROW_RIGHT)
    assert browser.get_attributes("#map .subgoal", "cy") == ["-3"]
    assert browser.get_attributes("#map .obstacle", "transform")[0].startswith("translate(0.5 -2)")
