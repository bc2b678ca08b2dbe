// Element creation and DOM patching. Strings only become text nodes, never markup.

const HANDLER_NAMES = ["onclick", "onchange", "oninput", "onsubmit", "onkeydown"];

export const getById = (id) => document.getElementById(id);

/**
 * Create an element, hyperscript style: `h("a.big", { href }, "text", child)`. Children may be
 * nested arrays; null and false are skipped.
 */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(properties)) {
    if (key === "style") Object.assign(element.style, value);
    else if (HANDLER_NAMES.includes(key)) element[key] = value;
    else if (value != null && value !== false) element.setAttribute(key, value);
  }
  element.append(...flattenChildren(children));
  return element;
}

/** Patch the children of `element` in place, which preserves focus, selection and scrolling. */
export function setChildren(element, ...children) {
  patchChildren(element, h("div", null, children));
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false);
}

function patchChildren(current, updated) {
  const newNodes = [...updated.childNodes];
  newNodes.forEach((node, index) => {
    const existing = current.childNodes[index];
    if (!existing) current.append(node);
    else if (existing.nodeName !== node.nodeName) existing.replaceWith(node);
    else patchNode(existing, node);
  });
  while (current.childNodes.length > newNodes.length) current.lastChild.remove();
}

function patchNode(current, updated) {
  if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== updated.data) current.data = updated.data;
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    // The user controls the `open` attribute of a <details>.
    if (value === current.getAttribute(name) || name === "open") continue;
    if (name === "style") current.style.cssText = updated.style.cssText;
    else if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  for (const name of HANDLER_NAMES) current[name] = updated[name];
  patchChildren(current, updated);
}
