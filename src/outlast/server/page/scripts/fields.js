// Reading the inputs that fields.py makes. JSON is joined as text, because parsing it would round a long number.
const inputOf = (field) => $("label [name]", field);
const initialText = (input) => (input.matches("select") ? ($("[selected]", input)?.value ?? "") : input.defaultValue);
const isEdited = (within) => $$("label [name]", within).some((input) => input.value !== initialText(input));

function membersOf(parent) {
  const pairs = $$(":scope > [data-member]", parent).map((field) => [field.dataset.member, jsonOf(field)]);
  return pairs.filter(([, json]) => json !== undefined).map((pair) => pair.join(": "));
}

function jsonOf(field) {
  const { kind, label, required, original, ifBlank } = field.dataset;
  if (kind === "object") return required !== undefined || isEdited(field) ? `{${membersOf(field).join(", ")}}` : undefined;
  if (original && !isEdited(field)) return original;
  const text = inputOf(field).value;
  try {
    if (text.trim()) return READERS[kind](text, field);
    if (required !== undefined && !ifBlank) throw new Error("It needs a value.");
    return ifBlank;
  } catch (error) {
    inputOf(field).focus();
    throw new Error(`${label}: ${error.message}`);
  }
}

const READERS = {
  choice: (json) => json,
  text: (text) => JSON.stringify(text),
  date: (text) => JSON.stringify(text),
  integer: (text) => matching(text, /^-?(0|[1-9]\d*)$/, "is not a whole number. Write it like 1500, with no points, commas, spaces or units."),
  number: readNumber,
  decimal: (text) => JSON.stringify(readNumber(text)),
  json: readJson,
  untyped: readUntyped,
};

function matching(text, pattern, complaint) {
  if (pattern.test(text.trim())) return text.trim();
  throw new Error(`“${text.slice(0, 40)}” ${complaint}`);
}

// A separator is not guessed at: 1,500 and 1.500 are a thousand times more in one country than in another.
function readNumber(text) {
  matching(text, /^(?!-?[1-9]\d{0,2}\.\d{3}$)/, "can be read in two ways. For thousands, leave out the point. For a fraction, add a 0 at the end.");
  return matching(text, /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i, "is not a plain number. Write it like 1500 or 0.5, with no commas, spaces or units.");
}

function readJson(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${text.slice(0, 40)} is not valid JSON. ${error.message}`);
  }
  return text.replace(/\s*\n\s*/g, " ").trim();
}

// With no declared type, only the person knows whether 12 is a number or a text.
function readUntyped(text, field) {
  const kind = $(":scope > select", field).value;
  if (!kind && /^([[{"]|(true|false|null|-?\d[\d.e+-]*)$)/i.test(text.trim())) throw new Error("Choose whether to send it as text or as JSON.");
  return READERS[kind || "text"](text);
}
