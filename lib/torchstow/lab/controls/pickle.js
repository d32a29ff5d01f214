// Reads a pickle into plain records. Nothing that it names is looked up or called.

const MOST_STEPS = 20e6;
// The opcodes that torch.load reads in safe mode.
const SAFE_OPCODES = new Set("\x80.(c\x81RbaesuQ)t\x85\x86\x87N\x88\x89}]\x8fJKMGXUhjqr\x8a");

// A dict is {pairs}, a list or tuple an array, a name {name}, and a call {name, args, state, pairs, items}.
// A storage is what `findStorage` makes of its description. Each name goes in the set `met.names`, and
// `met.unsafeOpcode` is set to the first opcode that safe mode would refuse.
function unpickle(cursor, met, findStorage) {
  const [memo, marks] = [new Map(), []];
  let stack = [];

  const number = (size) => cursor.number(size);
  const text = (lengthSize) => cursor.text(number(lengthSize));
  const raw = (lengthSize) => cursor.raw(number(lengthSize));
  const last = (count) => stack.splice(-count);
  const top = () => stack.at(-1);
  const called = ([callee, args]) => ({ name: callee.name, args, pairs: [], items: [] });

  function signed(size) {
    const value = number(size);
    return value >= 2 ** (8 * size - 1) ? value - 2 ** (8 * size) : value;
  }
  function line() {
    const end = cursor.bytes.indexOf(10, cursor.at);
    if (end < 0) throw new CutShort();
    return cursor.text(end + 1 - cursor.at).slice(0, -1);
  }
  function named(module, name) {
    const fromPython2 = module.replace(/^__builtin__$/, "builtins").replace(/^copy_reg$/, "copyreg");
    met.names.add(`${fromPython2}.${name}`);
    return { name: `${fromPython2}.${name}` };
  }
  function mark() {
    marks.push(stack);
    stack = [];
  }
  function sinceMark() {
    const items = stack;
    stack = marks.pop();
    return items;
  }
  function extend(items) {
    for (const item of items) (top().items ?? top()).push(item);
  }
  function fill(keysAndValues) {
    for (let i = 0; i < keysAndValues.length; i += 2) top().pairs.push(keysAndValues.slice(i, i + 2));
  }

  // The opcodes that push a value, with the names that Python's pickletools gives them.
  const values = {
    N: () => null, // NONE
    "\x88": () => true, // NEWTRUE
    "\x89": () => false, // NEWFALSE
    K: () => number(1), // BININT1
    M: () => number(2), // BININT2
    J: () => signed(4), // BININT
    "\x8a": () => signed(number(1)), // LONG1
    "\x8b": () => signed(number(4)), // LONG4
    G: () => new DataView(cursor.raw(8).slice().buffer).getFloat64(0), // BINFLOAT
    U: () => text(1), // SHORT_BINSTRING
    T: () => text(4), // BINSTRING
    "\x8c": () => text(1), // SHORT_BINUNICODE
    X: () => text(4), // BINUNICODE
    "\x8d": () => text(8), // BINUNICODE8
    C: () => raw(1), // SHORT_BINBYTES
    B: () => raw(4), // BINBYTES
    "\x8e": () => raw(8), // BINBYTES8
    "\x96": () => raw(8), // BYTEARRAY8
    ")": () => [], // EMPTY_TUPLE
    "]": () => [], // EMPTY_LIST
    "\x8f": () => [], // EMPTY_SET
    "}": () => ({ pairs: [] }), // EMPTY_DICT
    t: sinceMark, // TUPLE
    "\x91": sinceMark, // FROZENSET
    "\x85": () => last(1), // TUPLE1
    "\x86": () => last(2), // TUPLE2
    "\x87": () => last(3), // TUPLE3
    c: () => named(line(), line()), // GLOBAL
    "\x93": () => named(...last(2)), // STACK_GLOBAL
    R: () => called(last(2)), // REDUCE
    "\x81": () => called(last(2)), // NEWOBJ
    "\x92": () => called(last(3)), // NEWOBJ_EX
    h: () => memo.get(number(1)), // BINGET
    j: () => memo.get(number(4)), // LONG_BINGET
    Q: () => findStorage(stack.pop()), // BINPERSID
  };
  // And those that don't.
  const actions = {
    "\x80": () => cursor.skip(1), // PROTO
    "\x95": () => cursor.skip(8), // FRAME
    "(": mark, // MARK
    0: () => stack.pop(), // POP
    1: sinceMark, // POP_MARK
    q: () => memo.set(number(1), top()), // BINPUT
    r: () => memo.set(number(4), top()), // LONG_BINPUT
    "\x94": () => memo.set(memo.size, top()), // MEMOIZE
    a: () => extend(last(1)), // APPEND
    e: () => extend(sinceMark()), // APPENDS
    "\x90": () => extend(sinceMark()), // ADDITEMS
    s: () => fill(last(2)), // SETITEM
    u: () => fill(sinceMark()), // SETITEMS
    b: () => Object.assign(stack.at(-2), { state: stack.pop() }), // BUILD
  };

  for (let step = 0; step < MOST_STEPS; step++) {
    const code = number(1);
    const opcode = String.fromCharCode(code);
    if (!SAFE_OPCODES.has(opcode)) met.unsafeOpcode ??= code;
    if (opcode === ".") return stack.pop(); // STOP
    if (opcode in values) {
      const value = values[opcode](); // first, as it may change which stack is current
      stack.push(value);
    } else if (opcode in actions) actions[opcode]();
    else throw new Refusal(`Its pickle has the opcode ${code}, which this page doesn't read. ${USE_LIBRARY}`);
  }
  throw new Refusal(`Its pickle is too long for this page. ${USE_LIBRARY}`);
}
