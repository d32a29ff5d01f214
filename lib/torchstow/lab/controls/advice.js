// What to tell the owner of a checkpoint: what torch.load will do with it, and the code that loads it.

function listing(names, most = 5) {
  const rest = names.length > most ? ` and ${grouped(names.length - most)} more` : "";
  return (
    names
      .slice(0, most)
      .map((name) => inert(name))
      .join(", ") + rest
  );
}

// A Python string.
function quoted(text) {
  return JSON.stringify(text).replace(
    /\p{C}/gu,
    (character) => `\\U${character.codePointAt(0).toString(16).padStart(8, "0")}`,
  );
}

const unknownNames = ({ met }, allowed) => [...(met?.names ?? [])].filter((name) => !allowed.includes(name));

function devicesOf({ blocks }) {
  return [...new Set(blocks.map((block) => block.device))].filter((device) => device && device !== "cpu");
}

// Why torch.load refuses a file of PyTorch's in its default safe mode, or "" if it doesn't.
function whyRefused(header, allowed) {
  if (header.format === "torchscript") return "it is a TorchScript program, not a state dict";
  if (header.rearranged)
    return "it was zipped again, and its records are not in the folder where torch looks";
  const { unsafeOpcode } = header.met;
  if (unsafeOpcode)
    return `its pickle has the opcode ${unsafeOpcode}, of a protocol that safe mode doesn't read`;
  const unknown = unknownNames(header, allowed);
  return unknown.length ? `it names code that safe mode doesn't allow: ${listing(unknown)}` : "";
}

// What torch.load does with the file, as {refused, text}. For `status`, see the inspector's check.
function torchVerdict(header, allowed, status) {
  if (!header.met) return { refused: 0, text: "is not needed: this format holds no code." };
  const why = whyRefused(header, allowed);
  if (why) return { refused: 1, text: `will refuse it: ${why}.` };
  if (status === "damaged")
    return { refused: 0, text: "checks nothing, and would give you wrong values in silence." };
  const devices = devicesOf(header);
  const unless = devices.length
    ? ` It was saved on ${listing(devices)}, so without that device it needs map_location.`
    : "";
  return {
    refused: 0,
    text: `${status === "unchecked" ? "will open it even if it is damaged." : "will open it."}${unless}`,
  };
}

// Whether it holds tensors of torchao's that torchao still has a class for. Those of QDQLayout it has dropped.
function needsTorchao({ tensors, met }) {
  const names = [...(met?.names ?? [])].filter((name) => name.startsWith("torchao."));
  return (
    tensors.some((tensor) => tensor.wraps) &&
    names.length > 0 &&
    !names.some((name) => name.endsWith(".QDQLayout"))
  );
}

// The plainest code that loads the file rightly, or "" if there is none.
function loadingCode(fileName, header, allowed, status) {
  if (status === "damaged" || header.skippedData) return "";
  const path = quoted(fileName);
  const torchLoad = `state = torch.load(${path}${devicesOf(header).length ? ', map_location="cpu"' : ""})`;
  if (needsTorchao(header))
    return `import torch\nimport torchao.quantization  # lets safe mode build its tensors\n${torchLoad}`;
  const onlyOurs = header.format === "gguf" || header.ours || header.tensors.some((tensor) => tensor.ours);
  const misnamed = header.met && fileName.endsWith(".safetensors"); // newer torch goes by the name
  // stow.load checks the data as it reads, so it is also the one for data that this page has not checked.
  if (onlyOurs || misnamed || status === "unchecked" || torchVerdict(header, allowed, status).refused) {
    return `import torchstow as stow\nstate = stow.load(${path})`;
  }
  if (header.format === "safetensors")
    return `from safetensors.torch import load_file\nstate = load_file(${path})`;
  return `import torch\n${torchLoad}`;
}

// Anything else that the owner should know.
function remarks(fileName, header) {
  const empty = header.tensors.filter((tensor) => tensor.kind === "meta").length;
  return [
    empty && `${grouped(empty)} of its tensors were saved on the meta device, and so have no values.`,
    header.skippedData &&
      "It was written under torch.serialization.skip_data: its tensors are blank unless they were filled in later.",
    /-\d+-of-\d+\./.test(fileName) &&
      "By its name, it is one shard of a model. Give stow.load its folder to get all of them.",
  ].filter(Boolean);
}
