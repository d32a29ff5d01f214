// Reads a pickle into plain records. Nothing that it names is looked up or called.

class Unreadable extends Error {}

const MOST_STEPS = 20e6;
// The opcodes that torch.load reads in safe mode.
const SAFE_OPCODES = new Set([..."\x80.(c\x81RbaesuQ)t\x85\x86\x87N\x88\x89}]\x8fJKMGXUhjqr\x8a"].map((c) => c.charCodeAt(0)));

// A dict is {pairs}, a list or tuple an array, a name {name}, and a call {name, args, state, pairs, items}.
function unpickle(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const [memo, marks, names] = [new Map(), [], new Set()];
  let [stack, at, unsafeOpcode] = [[], 0, null];
  const skip = (count) => {
    if (!(count >= 0 && at + count <= bytes.length)) throw new Unreadable("The file is damaged: its pickle is cut short.");
    return (at += count) - count;
  };
  const number = (size) => (size === 8 ? Number(view.getBigUint64(skip(8), true)) : view[`getUint${8 * size}`](skip(size), true));
  const raw = (count) => bytes.subarray(skip(count), at);
  const decoder = new TextDecoder();
  const text = (count) => decoder.decode(raw(count));
  const line = () => text(bytes.indexOf(10, at) + 1 - at || -1).slice(0, -1);
  const long = (count) => raw(count).reduceRight((sum, byte, i) => 256 * sum + (i === count - 1 && byte > 127 ? byte - 256 : byte), 0);
  const marked = () => [stack, (stack = marks.pop())][0];
  const top = () => stack.at(-1);
  const named = (module, name) => {
    const full = `${module.replace(/^__builtin__$/, "builtins").replace(/^copy_reg$/, "copyreg")}.${name}`;
    names.add(full);
    return { name: full };
  };
  const called = ([callee, args]) => ({ name: callee.name, args, pairs: [], items: [] });
  const extend = (items, target = top()) => items.forEach((item) => (target.items ?? target).push(item));
  const fill = (flat, target = top()) => range(flat.length / 2).forEach((i) => target.pairs.push(flat.slice(2 * i, 2 * i + 2)));

  // Those that push what they return, and then those that don't.
  const values = {
    N: () => null, "\x88": () => true, "\x89": () => false,
    K: () => number(1), M: () => number(2), J: () => view.getInt32(skip(4), true), G: () => view.getFloat64(skip(8)),
    "\x8a": () => long(number(1)), "\x8b": () => long(number(4)),
    "\x8c": () => text(number(1)), U: () => text(number(1)), X: () => text(number(4)), T: () => text(number(4)), "\x8d": () => text(number(8)),
    C: () => raw(number(1)), B: () => raw(number(4)), "\x8e": () => raw(number(8)), "\x96": () => raw(number(8)),
    ")": () => [], "]": () => [], "\x8f": () => [], "}": () => ({ pairs: [] }), t: marked, "\x91": marked,
    "\x85": () => stack.splice(-1), "\x86": () => stack.splice(-2), "\x87": () => stack.splice(-3),
    c: () => named(line(), line()), "\x93": () => named(...stack.splice(-2)),
    R: () => called(stack.splice(-2)), "\x81": () => called(stack.splice(-2)), "\x92": () => called(stack.splice(-3)),
    h: () => memo.get(number(1)), j: () => memo.get(number(4)), Q: () => ({ storage: stack.pop() }),
  };
  const actions = {
    "\x80": () => skip(1), "\x95": () => skip(8), "(": () => (marks.push(stack), (stack = [])), 0: () => stack.pop(), 1: marked,
    q: () => memo.set(number(1), top()), r: () => memo.set(number(4), top()), "\x94": () => memo.set(memo.size, top()),
    a: () => extend(stack.splice(-1)), e: () => extend(marked()), "\x90": () => extend(marked()),
    s: () => fill(stack.splice(-2)), u: () => fill(marked()),
    b: () => Object.assign(stack.at(-2), { state: stack.pop() }),
  };
  for (let step = 0; step < MOST_STEPS; step++) {
    const code = number(1);
    const op = String.fromCharCode(code);
    if (!SAFE_OPCODES.has(code)) unsafeOpcode ??= code;
    if (op === ".") return { tree: stack.pop(), names: [...names], unsafeOpcode };
    if (op in values) {
      const value = values[op](); // first, as it may change which stack is current
      stack.push(value);
    } else if (op in actions) actions[op]();
    else throw new Unreadable(`Its pickle has the opcode ${code}, which this page doesn't read. Use torchstow inspect.`);
  }
  throw new Unreadable("Its pickle is too long for this page. Use torchstow inspect.");
}
