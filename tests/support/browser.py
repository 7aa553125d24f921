"""Drive Chromium or Firefox through Selenium, recording console messages and network requests."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

DESKTOP_SIZE_PX, PHONE_SIZE_PX = (1280, 900), (360, 640)
_TIMEOUT_S = 60
_PROGRAMS = {
    "chromium": (["chromium", "chromium-browser", "google-chrome"], ["chromedriver"]),
    "firefox": (["firefox-esr", "firefox"], ["geckodriver"]),
}
# The page's policy blocks requests before the driver sees them, so its violations count too.
_REPORT_VIOLATIONS = """() => addEventListener(
    "securitypolicyviolation", (event) => console.error(`Blocked ${event.blockedURI}`))"""


def _find_program(names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"{names[0]} is not on the path")


def _start_driver(name):
    # With explicit paths, Selenium downloads neither a browser nor a driver.
    browser_path, driver_path = map(_find_program, _PROGRAMS[name])
    options = webdriver.FirefoxOptions() if name == "firefox" else webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = browser_path, True
    options.add_argument("--headless")
    if name == "firefox":
        # After a download, its panel or a PDF viewer tab would take the focus from the page.
        options.set_preference("pdfjs.disabled", True)
        options.set_preference("browser.download.alwaysOpenPanel", False)
        return webdriver.Firefox(options, webdriver.FirefoxService(driver_path))
    options.add_argument("--no-sandbox")  # Chromium's sandbox does not run as root
    options.add_argument("--disable-smooth-scrolling")
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


class Browser:
    """One browser process with one tab. Methods take CSS selectors."""

    def __init__(self, name, download_directory):
        self.driver, self.download_directory = _start_driver(name), download_directory
        self.messages, self.requested_urls = [], []
        script = self.driver.script
        script.add_console_message_handler(self.messages.append)
        script.add_javascript_error_handler(self.messages.append)
        script.add_preload_script(_REPORT_VIOLATIONS)
        self.driver.network.add_event_handler(
            "before_request_sent", lambda event: self.requested_urls.append(event["request"]["url"])
        )
        self.driver.browser.set_download_behavior(
            allowed=True, destination_folder=str(download_directory)
        )

    def close_browser(self):
        # Selenium would join its WebSocket thread, which may sit in a select call for 10 s.
        self.driver._websocket_connection.response_wait_timeout = 0
        self.driver.quit()

    def open_page(self, url, size_px=DESKTOP_SIZE_PX, ready_selector="#browser:not([hidden])"):
        """Load `url` as a new document, even if only its fragment differs from the current one."""
        self.driver.get("about:blank")
        viewport = dict(zip(("width", "height"), size_px))
        context = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=context, viewport=viewport)
        self.driver.get(url)
        self.wait_until(lambda: self.find_elements(ready_selector))

    def reload_page(self):
        self.driver.refresh()
        self.wait_until(lambda: self.find_elements("#browser:not([hidden])"))

    def wait_until(self, get_value):
        """Return the first truthy result of `get_value`."""
        return WebDriverWait(self.driver, _TIMEOUT_S, 0.02).until(lambda _: get_value())

    def run_in_page(self, source):
        """Run `source` in the page's own realm, from which Firefox isolates a driver's scripts."""
        script = "document.head.appendChild(document.createElement('script')).text = arguments[0]"
        self.driver.execute_script(script, source)

    def find_elements(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def map_elements(self, selector, expression):
        """Return the JavaScript `expression` for each matching `element`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})"
        return self.driver.execute_script(script, selector)

    def get_texts(self, selector):
        """Return the text of each matching element that is displayed."""
        texts = self.map_elements(
            selector, "element.checkVisibility() ? element.textContent : null"
        )
        return [" ".join(text.split()) for text in texts if text is not None]

    def get_text(self, selector):
        (text,) = self.get_texts(selector)
        return text

    def get_attributes(self, selector, name):
        return self.map_elements(selector, f"element.getAttribute('{name}')")

    def click_element(self, selector):
        element = self.driver.find_element(By.CSS_SELECTOR, selector)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def select_option(self, selector, value):
        self.click_element(f'{selector} option[value="{value}"]')

    def press_keys(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def download_file(self, selector, file_name):
        """Click `selector`, and return the content of the file that it saves."""
        path = self.download_directory / file_name
        self.click_element(selector)
        # Browsers write to a second, temporary file until the download is complete.
        self.wait_until(lambda: [*path.parent.iterdir()] == [path] and path.stat().st_size)
        content = path.read_bytes()
        path.unlink()
        return content
