// DOM helpers. A string becomes a text node, and is never parsed.

const byId = (id) => document.getElementById(id);

/** `spec` is a tag with any classes, as in "p.quiet". Children may be nested lists; false and null are left out. */
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** The Content-Security-Policy forbids a style attribute, but allows this. */
function withStyle(element, style) {
  Object.assign(element.style, style);
  return element;
}

function table(headings, rows) {
  return el("table", el("thead", el("tr", headings.map((heading) => el("th", heading)))), el("tbody", rows));
}

function row(cells, spec = "tr") {
  return el(spec, cells.map((cell) => el("td", cell)));
}

/** Make `content` the only child. What has not changed stays, and so keeps the focus or a selection. */
function show(parent, content) {
  if (parent.childNodes.length === 1) patch(parent.firstChild, content);
  else parent.replaceChildren(content);
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!hasSameShape(old, fresh)) return old.replaceWith(fresh);
  [...fresh.childNodes].forEach((child, index) => patch(old.childNodes[index], child));
}

function hasSameShape(a, b) {
  const outline = (element) => [element.tagName, element.childNodes.length, ...attributesOf(element)].join("\n");
  const attributesOf = (element) => [...element.attributes].map(({ name, value }) => `${name}=${value}`);
  return a instanceof Element && b instanceof Element && outline(a) === outline(b);
}
