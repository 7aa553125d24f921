// DOM construction. Text is assigned through textContent, so no name is parsed as markup.
export const getElement = (id) => document.getElementById(id);

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

export function appendElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  setAttributes(element, attributes);
  element.textContent = text;
  return parent.appendChild(element);
}

// Hides `element` if `text` is empty.
export function setOptionalText(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

// `options` holds [value, label] pairs. Elements are reused, so an open menu keeps its position.
export function setOptions(select, options, selectedValue) {
  select.length = options.length;
  options.forEach(([value, text], index) => Object.assign(select.options[index], { value, text }));
  select.value = selectedValue;
}

export function appendAgentLabel(parent, agent) {
  appendElement(parent, "span", { class: "glyph", style: `color: ${agent.colour}`, "aria-hidden": true }, agent.glyph);
  appendElement(parent, "span", { class: "agent-name" }, agent.name);
}
