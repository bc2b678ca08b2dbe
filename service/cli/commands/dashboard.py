"""`clew dashboard`."""

from typing import Annotated

from ...client import Client
from ...common.paths import get_login_path, write_private_file
from ..output import Output
from ..parameters import Option


def open_dashboard(
    client: Client,
    out: Output,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the link.")] = False,
) -> None:
    """Open the dashboard in a browser, signed in."""
    link = client.dashboard_link()
    out.print_result(
        {"url": link}, "This link signs one browser in, within five minutes:", f"  {link}"
    )
    if not (no_browser or out.as_json):
        open_via_redirect_file(link)


def open_via_redirect_file(link: str) -> None:
    """Open `link` through a private redirect file, since any local user can read process arguments.

    Do nothing if no graphical browser is available.
    """
    import html
    import webbrowser

    try:
        browser = webbrowser.get()
    except webbrowser.Error:
        return
    # Text-mode browsers would occupy the terminal, and cannot run the dashboard.
    if browser.name in ("www-browser", "links", "elinks", "lynx", "w3m"):
        return
    page = get_login_path().with_name("dashboard.html")
    write_private_file(page, f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">\n')
    browser.open(page.as_uri())
