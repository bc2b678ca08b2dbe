// The light or dark theme. It follows the system setting until the user selects one.

const STORAGE_KEY = "clew.theme";
const root = document.documentElement;
const darkSchemeQuery = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  root.dataset.theme =
    localStorage.getItem(STORAGE_KEY) ?? (darkSchemeQuery.matches ? "dark" : "light");
  for (const element of document.querySelectorAll(".redrawable")) element.redraw();
}

export function toggleTheme() {
  localStorage.setItem(STORAGE_KEY, root.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
}

/** Return the value of the CSS variable `--name`, for drawing on a canvas. */
export const getColor = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

/** Call `redraw` whenever the theme or the width of `element` changes. */
export function registerRedraw(element, redraw) {
  element.classList.add("redrawable");
  element.redraw = redraw;
  let width = 0;
  new ResizeObserver(() => {
    // Drawing changes the height, which is not allowed inside a ResizeObserver callback.
    if (width !== element.clientWidth) requestAnimationFrame(redraw);
    width = element.clientWidth;
  }).observe(element);
}

darkSchemeQuery.addEventListener("change", applyTheme);
applyTheme();
