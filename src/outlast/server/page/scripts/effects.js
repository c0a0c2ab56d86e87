// The Effects view. An address holds instants, so that it means the same in every time zone, and an input local time.
const instantOf = (input) => input.value && new Date(input.value).toISOString();

function showInstant(input) {
  const date = new Date(input.dataset.instant);
  input.value = input.dataset.instant && new Date(date - date.getTimezoneOffset() * 60000).toISOString().slice(0, 16);
}

// Nothing is saved unless every page has come. The byte order mark tells a spreadsheet that it is UTF-8.
async function exportEffects(path) {
  const parts = ["\ufeff"];
  for (let after = ""; after !== null; ) {
    const response = await request(`${path}&after=${after}`, { timeout: 60000 });
    const text = await response.text();
    parts.push(after ? text.slice(text.indexOf("\n") + 1) : text);
    after = response.headers.get("Outlast-Next");
  }
  const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "effects.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

addEventListener("click", ({ target }) => {
  if (!target.dataset.export || target.ariaBusy) return;
  whileBusy(target, exportEffects(target.dataset.export)).catch((error) => toast(`Nothing was saved. ${error.message}`, true));
});
