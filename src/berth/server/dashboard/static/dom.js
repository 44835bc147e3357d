// Describing a page, and changing the document only where it differs from its description. An element that stays is
// never made anew, so a refresh keeps focus, selection and scroll. Strings only ever become text nodes.

const SVG_TAGS = new Set(["svg", "path"]);
const UNPRINTABLE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

const described = new WeakMap();

class Description {
  constructor(selector, props, children) {
    Object.assign(this, { selector, props, children });
  }
}

/** `h("a.quiet", {href}, "text")`. The props may be left out. Children may be nested lists, or false or null. */
export function h(selector, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  return new Description(selector, props, rest);
}

/** With control characters spelt out, as in the terminal, and those that would reorder the text around them. */
function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

/** Make the children of `parent` as described. */
export function render(parent, ...children) {
  const wanted = new Map(identified(children, ""));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const identity = described.get(node)?.identity;
    if (wanted.has(identity)) kept.set(identity, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = kept.get(identity) ?? create(child);
    if (node === next) next = node.nextSibling;
    else if (node.contains(document.activeElement)) next = skipTo(node, next);
    else parent.insertBefore(node, next);
    update(node, identity, child);
  }
}

/** A child is known by its `key`, or else by its place among its siblings, the absent ones included. */
function* identified(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* identified(child, `${path}${index}.`);
    else if (child instanceof Description) yield [`${child.selector} ${path}${child.props.key ?? index}`, child];
    else if (child || child === 0) yield [`${path}${index}`, printable(child)];
  }
}

/** Moving an element would take the focus from it, so those that are in its way move instead. */
function skipTo(node, first) {
  const passed = [];
  for (let each = first; each !== node; each = each.nextSibling) passed.push(each);
  node.after(...passed);
  return node.nextSibling;
}

function create(child) {
  if (typeof child === "string") return document.createTextNode(child);
  const [tag] = child.selector.split(".");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, identity, child) {
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    described.set(node, { identity });
    return;
  }
  const before = described.get(node)?.props ?? {};
  const { key, rendered, ...props } = child.props;
  props.class = [...child.selector.split(".").slice(1), props.class].filter(Boolean).join(" ") || null;
  described.set(node, { identity, props });
  render(node, ...child.children);
  for (const name of Object.keys({ ...before, ...props })) {
    if (props[name] !== before[name]) set(node, name, props[name]);
  }
  rendered?.(node);
}

function set(element, name, value) {
  if (name.startsWith("on") || name === "checked") {
    element[name] = value ?? null;
  } else if (name === "style") {
    for (const [property, text] of Object.entries(value ?? {})) element.style.setProperty(property, text);
  } else if (name === "value" && element.matches("input, select")) {
    if (!element.matches("input:focus")) element.value = value ?? "";
  } else if (value === null || value === undefined || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : printable(value));
  }
}
