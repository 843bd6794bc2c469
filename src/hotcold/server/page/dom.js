// Small helpers for the document.
export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A click changes what lies under the pointer, so the second of a double click must not count.
export function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.matches("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

const notices = new Map();

// Each topic has one message at a time. An empty one withdraws it.
export function notify(topic, message) {
  notices.set(topic, message);
  const text = [...notices.values()].filter(Boolean).join("\n");
  if ($("notice").textContent !== text) $("notice").textContent = text; // or it is read out again
}

// Gives `shown` the children of `wanted`. It changes as little as it can, so that a selection stays.
export function patch(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.nodeName === "BUTTON" && child.nodeName === "BUTTON") return; // may say "Copied"
    else if (old instanceof Text && child instanceof Text) patchText(old, child.data);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) patch(old, child);
    else old.replaceWith(child);
  });
  while (shown.childNodes.length > children.length) shown.lastChild.remove();
}

export function patchText(node, text) {
  const before = node.data;
  let same = 0;
  while (same < before.length && before[same] === text[same]) same++;
  node.replaceData(same, before.length - same, text.slice(same));
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP from another machine, such as a phone, only the older way is allowed.
    const holder = document.body.appendChild(element("textarea", { value: text, readOnly: true }));
    holder.select();
    document.execCommand("copy");
    holder.remove();
    button.focus();
  }
  button.dataset.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = button.dataset.label), 1500);
}
