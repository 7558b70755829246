// Building and updating the page. Strings only ever become text nodes or attribute values.

const SVG_TAGS = new Set(["svg", "path"]);

export const byId = (id) => document.getElementById(id);

/** An element. `tag` may carry classes, as "p.muted". What is false or null is left out. */
export function h(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = SVG_TAGS.has(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  element.classList.add(...classes);
  const { style = {}, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(style)) element.style.setProperty(key, value);
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[key] = value;
    else if (isShown(value)) element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => value !== false && value != null;

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  h("a", { href: url, download: name }).click();
  URL.revokeObjectURL(url);
}

/** Changes only what differs, so that focus, selection and scrolling survive an update. */
export function render(parent, ...children) {
  patchChildren(parent, h("div", children));
}

// A node with a key is never reused for another thing, so a link or button keeps its meaning.
const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(parent, model) {
  const spare = Map.groupBy([...parent.childNodes], keyOf);
  const nodes = [...model.childNodes].map((wanted) => {
    const old = spare.get(keyOf(wanted))?.shift();
    return old ? patch(old, wanted) : wanted;
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(node, model) {
  if (node.isEqualNode(model) || model.dataset?.unmanaged) return node;
  if (node instanceof Text) {
    node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    // The content security policy forbids setting a style as an attribute.
    if (name === "style") node.style.cssText = value;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = model.onclick;
  patchChildren(node, model);
  return node;
}
