"""A page object for the dashboard, which records console errors and cross-origin requests."""

from playwright.sync_api import expect

from tests.support.service import TIMEOUT

MARKUP = "<img src=x onerror=alert(1)><b>bold"


class DashboardTab:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.main = page.locator("main")
        self.errors = []
        self.requests = []
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("console", self._on_console_message)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("request", self._on_request)

    def _on_console_message(self, message):
        if message.type == "error":
            self.errors.append(message.text)

    def _on_request(self, request):
        self.requests.append(request.url)
        if not request.url.removeprefix("blob:").startswith(f"{self.url}/"):
            self.errors.append(f"cross-origin request: {request.url}")

    def ignore_load_errors(self, *causes):
        """Discard load errors with one of `causes`. Chromium logs them even if they are handled."""
        self.errors = [
            error
            for error in self.errors
            if not (
                error.startswith("Failed to load resource")
                and any(cause in error for cause in causes)
            )
        ]

    def wait_until_loaded(self):
        expect(self.main).to_have_attribute("aria-busy", "false")
        return self

    def open_view(self, view):
        """Navigate to `view`, and wait until it has loaded."""
        self.page.evaluate(
            """view => new Promise((resolve) => {
                if (location.hash === `#/${view}`) return resolve();
                addEventListener("hashchange", resolve, { once: true });
                location.hash = `#/${view}`;
            })""",
            view,
        )
        return self.wait_until_loaded()

    def get_card(self, title):
        return (
            self.main.locator(".card, .tile")
            .filter(has=self.page.get_by_role("heading", name=title))
            .last
        )

    def get_row(self, text):
        return self.main.get_by_role("row").filter(has_text=text).first
