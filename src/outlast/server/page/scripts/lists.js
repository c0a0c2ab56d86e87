// Lists of cards, which never move by themselves. A card keeps its place and its height until the operator asks for a new list.
const arrivals = new Set();

function mergeList(list, fresh) {
  const items = new Map([...list.children].map((item) => [item.dataset.key, item]));
  const outOfOrder = [];
  const listed = new Set([...fresh.children].map((item) => item.dataset.key));
  for (const key of arrivals) if (!listed.has(key)) arrivals.delete(key);
  for (const item of [...fresh.children]) {
    const { key } = item.dataset;
    if (items.has(key)) {
      updateItem(items.get(key), item);
      items.delete(key);
      outOfOrder.splice(0).forEach((key) => arrivals.add(key));
    } else {
      list.append(prepare(item));
      outOfOrder.push(key);
    }
  }
  items.forEach((item) => item.classList.add("unlisted"));
}

function keepingHeight(item, change) {
  const placeOf = (button) => `${button.offsetLeft} ${button.offsetTop}`;
  const places = new Map($$("[data-path]", item).map((button) => [button, placeOf(button)]));
  item.style.height ||= `${item.getBoundingClientRect().height}px`;
  change();
  markIfClipped(item);
  // A button that has shifted within its card may now be where the operator was aiming at another.
  for (const [button, place] of places) if (placeOf(button) !== place) disarm(button);
}

// A card that has outgrown its height gets a bar that offers the rest. It is measured without that bar.
function markIfClipped(card) {
  delete card.dataset.clipped;
  card.toggleAttribute("data-clipped", card.scrollHeight > card.clientHeight + 8);
}

function updateItem(item, fresh) {
  item.classList.remove("unlisted");
  if (sources.get(item) === fresh.outerHTML) return;
  delete item.dataset.final;
  keepingHeight(item, () => merge(item, fresh));
}

function showOutcome(card, outcome) {
  const hadFocus = card.contains(document.activeElement);
  keepingHeight(card, () => $(".controls", card).replaceChildren(prepare(outcome)));
  if ("deleted" in outcome.dataset) erase(card);
  sources.delete(card);
  sources.delete($(".controls", card));
  card.classList.add("decided", "unlisted");
  card.toggleAttribute("data-final", "final" in outcome.dataset);
  if (hadFocus) card.focus({ preventScroll: true });
}

function erase(card) {
  $(".facts", card).replaceChildren();
  card.dataset.name = card.ariaLabel = card.dataset.key.split("/")[0];
  forgetDrafts(card.dataset.key);
}

// A card that the view no longer lists may have been decided, or only have moved to another page.
async function refreshCards(cards, signal) {
  if (!cards.length) return;
  const query = new URLSearchParams(cards.map((card) => ["watch", card.dataset.watch]));
  const { cards: html } = await (await request(`view/cards?${query}`, { signal })).json();
  for (const fresh of [...parse(html).children]) {
    const card = cards.find((card) => card.dataset.key === fresh.dataset.key);
    const unlisted = card.matches(".unlisted");
    if (fresh.matches(".outcome")) showOutcome(card, fresh);
    else updateItem(card, fresh), card.classList.toggle("unlisted", unlisted);
    card.checked = performance.now();
  }
  showSelection();
}

// A final outcome is asked for too, though seldom, since its session may yet be deleted.
function unlistedCardsToCheck() {
  const isDue = (card) => !("final" in card.dataset) || performance.now() - card.checked > 5000;
  return $$(".card.unlisted").filter(isDue).sort((a, b) => (a.checked ?? 0) - (b.checked ?? 0)).slice(0, 20);
}

function announceArrivals() {
  const failures = [...arrivals].filter((key) => key.endsWith("/failure")).length;
  const among = failures ? ` (${failures} ${failures === 1 ? "failure" : "failures"})` : "";
  showNotice($("#fresh"), arrivals.size ? `${arrivals.size} new${among}: show` : "");
}

// Opening a card, or a part of it, is the operator's own doing, so the card may grow.
function unfold(card) {
  card?.style.removeProperty("height");
  card?.removeAttribute("data-clipped");
  disarmAll();
}

addEventListener("toggle", ({ target }) => unfold(target.closest(".card")), true);
addEventListener("resize", () => $$(".card").forEach(markIfClipped));
addEventListener("click", ({ target }) => {
  const card = target.matches(".unfold") && target.closest(".card");
  if (card) unfold(card), card.focus({ preventScroll: true });
});

addEventListener("keydown", (event) => {
  if (event.target.closest("input:not([type=checkbox]), textarea, select, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { j: 1, k: -1, J: 10, K: -10 }[event.key];
  if (event.key === "/") event.preventDefault(), $("[type=search]")?.focus(), $("[type=search]")?.select();
  if (!step) return;
  const items = $$(".card, .row");
  const at = items.findIndex((item) => item.contains(document.activeElement));
  items[Math.max(0, Math.min(at + step, items.length - 1))]?.focus();
});
