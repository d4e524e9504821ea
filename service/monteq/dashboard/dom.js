// DOM creation and patching. Strings always become text nodes, never markup.

/** Create an element (hyperscript), omitting null and false children and attributes. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (!isPresent(value)) continue;
    if (name === "style")
      element.style.cssText = value; // the page's CSP forbids the attribute
    else if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/**
 * Replace `parent`'s children, mutating only what differs, so that focus, text selection and
 * scroll position are preserved. Elements with `data-key` are matched by key.
 */
export function patchChildren(parent, ...children) {
  reconcileChildren(parent, h("div", {}, children));
}

function reconcileChildren(parent, template) {
  const newNodes = [...template.childNodes];
  const keys = new Set(newNodes.map(getKey));
  const existingByKey = new Map([...parent.children].map((child) => [getKey(child), child]));
  for (const [key, child] of existingByKey) if (key !== undefined && !keys.has(key)) child.remove();
  newNodes.forEach((node, index) => {
    const nodeAtIndex = parent.childNodes[index] ?? null;
    const existing = getKey(node) === undefined ? nodeAtIndex : existingByKey.get(getKey(node));
    const isReusable = existing?.nodeName === node.nodeName && getKey(existing) === getKey(node);
    if (isReusable) patchNode(existing, node);
    if (!isReusable || existing !== nodeAtIndex)
      parent.insertBefore(isReusable ? existing : node, nodeAtIndex);
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}

function patchNode(existing, node) {
  if (existing instanceof Text) {
    if (existing.data !== node.data) existing.data = node.data;
    return;
  }
  for (const name of new Set([...existing.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === existing.getAttribute(name)) continue;
    if (value === null) existing.removeAttribute(name);
    else if (name === "style") existing.style.cssText = value;
    else existing.setAttribute(name, value);
  }
  existing.onclick = node.onclick;
  reconcileChildren(existing, node);
}

const getKey = (node) => node.dataset?.key;
const isPresent = (value) => value != null && value !== false;
