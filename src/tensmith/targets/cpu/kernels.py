"""Writes one kernel as the body of a C function."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensmith.core.dtypes import BOOL, INT32, INT64
from tensmith.core.symbolic import Size, Symbol, stride, symbols
from tensmith.kernel import ir
from tensmith.targets.cpu.indices import Binding, Indices
from tensmith.targets.cpu.packing import PackedStores, pack_stores
from tensmith.targets.cpu.polling import should_poll
from tensmith.targets.cpu.spelling import Speller, c_number, c_type, in_memory

_LONGEST_NESTED = 56  # characters of an expression that is written where it is used
_ATOMICS = {"load": "load_n", "xchg": "exchange_n"}  # The others are `fetch_` and their name.


@dataclass(frozen=True)
class Surroundings:
    """What a kernel's code takes from the program that it is part of."""

    speller: Speller
    sizes: Mapping[Symbol, str]  # where each dynamic one is
    scratch: Mapping[ir.Buffer, Size]  # offsets in bytes
    failure_code: Callable[[str], int]


def tensors_of(kernel: ir.Kernel) -> list[ir.Buffer]:
    """The buffers that a launch passes, in order."""
    return [buffer for buffer in kernel.buffers if buffer.space is ir.Space.GLOBAL]


def write_kernel(kernel: ir.Kernel, surroundings: Surroundings) -> str:
    """The text depends on nothing but what the kernel does, so equal kernels give equal text."""
    return _Writer(kernel, surroundings).write()


class _Writer:
    def __init__(self, kernel: ir.Kernel, surroundings: Surroundings) -> None:
        self.kernel, self.surroundings, self.speller = kernel, surroundings, surroundings.speller
        sizes = {symbol: f"size{n}" for n, symbol in enumerate(surroundings.sizes)}
        self.indices = Indices({kernel.task: "task", kernel.follows: "follows", **sizes})
        self.uses = Counter(x for statement in ir.walk(kernel.body) for x in ir.operands(statement))
        self.names: dict[ir.Register | ir.Buffer, str] = {}
        self.variables: dict[ir.Variable, str] = {}  # as they are assigned to
        self.lines: list[tuple[int, str | Binding]] = []
        self.depth = 1
        # The value that the last line defines, which its only user may take in as an expression.
        self.latest: tuple[ir.Register, str] | None = None

    def write(self) -> str:
        self._line("POLL;")
        for number, place in enumerate(self.surroundings.sizes.values()):
            self._line(f"const ix size{number} = {place};")
        for number, buffer in enumerate(tensors_of(self.kernel)):
            self.names[buffer] = f"tensor{number}"
            self._line(f"{_element(buffer)} *const tensor{number} = buffers[{number}];")
        if self.surroundings.scratch:
            self._line("char *const own = context->scratch + thread * context->scratch_bytes;")
        for number, (buffer, offset) in enumerate(self.surroundings.scratch.items()):
            start, name = self.indices.spell(offset), f"scratch{number}"
            self.names[buffer] = name
            definition = f"{_element(buffer)} *const {name} = (void *)(own + ({start}));"
            self.indices.start.lines.append(definition)
        self._line(self.indices.start)
        self._block(self.kernel.body)
        return "".join(
            f"{'  ' * depth}{line}\n"
            for depth, entry in self.lines
            for line in (entry.lines if isinstance(entry, Binding) else [entry])
        )

    def _block(self, block: ir.Block) -> None:
        # What is saturated may be needed twice, and so must have a name.
        self.uses.update(
            x.operands[0] for x in block if isinstance(x, ir.Compute) and x.function == "saturate"
        )
        for statement in pack_stores(block, self._is_whole):
            if isinstance(statement, PackedStores):
                self._store_packed(statement.stores)
            else:
                self._statement(statement)

    def _statement(self, statement: ir.Statement) -> None:
        speller, spell = self.speller, self.indices.spell
        match statement:
            case ir.Compute(result, function, (a, *others)) if self._is_by_element(statement):
                values = [self._value(a), *(self._value(x, True) for x in others)]
                self._define(
                    result, speller.call(f"{function}_by_element", result.dtype, True, *values)
                )
            case ir.Compute(result, function, operands):
                values = [self._value(x, result.vector) for x in operands]
                self._define(result, speller.compute(function, result, operands[-1].dtype, values))
            case ir.Shuffle(result, (a, b), picks):
                mask = "i32v" if result.dtype == BOOL else f"i{8 * result.dtype.itemsize}v"
                words = [mask, self._value(a), self._value(b), *map(str, picks)]
                self._define(result, f"SHUFFLE({', '.join(words)})")
            case ir.First(result, operand):
                self._define(result, f"({c_type(result.dtype)}){self._name(operand)}[0]")
            case ir.FromIndex(result, index):
                self._from_index(result, index)
            case ir.ToIndex(symbol, value):
                name = f"(ix){self._copy(value)}{'[lane]' * value.vector}"
                self._line(self.indices.bind(symbol, name))
            case ir.Load(result, buffer, offset, _, mask):
                self._load(result, buffer, offset, self._name(mask) if mask else None)
            case ir.Store(buffer, offset, value, _, mask):
                self._store(buffer, offset, value, self._name(mask) if mask else None)
            case ir.Atomic():
                self._atomic(statement)
            case ir.Prefetch(buffer, offset, near):
                self._line(f"__builtin_prefetch({self._address(buffer, offset)}, 0, {2 + near});")
            case ir.Forget():
                self._line('__asm__ volatile("" : : : "memory");')
            case ir.Assign(variable, value, declares):
                self._assign(variable, self._value(value, variable.vector), declares)
            case ir.Check(fault, message):
                each = f"FOR_LANES({self.kernel.lanes}) " * fault.vector
                code = self.surroundings.failure_code(message)
                fail = f"__atomic_store_n(&context->failure, {code}, __ATOMIC_RELAXED);"
                self._line(f"{each}if ({self._name(fault)}{'[lane]' * fault.vector}) {fail}")
            case ir.Break(flag):
                failed = "__atomic_load_n(&context->failure, __ATOMIC_RELAXED)"
                self._line(f"if ({self._value(flag)} || {failed}) break;")
            case ir.Count(counter, amount):
                add = f"(context->timings + {counter}, {self._value(amount)}, __ATOMIC_RELAXED)"
                self._line(f"if (context->timings) __atomic_fetch_add{add};")
            case ir.For(symbol, start, stop, body):
                i = self.indices.fresh("j")
                head = f"for (ix {i} = {spell(start)}; {i} < {spell(stop)}; {i}++)"
                polls = ["POLL;"] if should_poll(statement) else []
                self._nested(head, body, *polls, self.indices.bind(symbol, i))
            case ir.When(amount, body):
                self._nested(f"if ({spell(amount)} > 0)", body)

    def _assign(self, variable: ir.Variable, text: str, declares: bool) -> None:
        dtype, kind = variable.dtype, c_type(variable.dtype, variable.vector)
        if declares:
            self.variables[variable] = self.indices.fresh("r")
        self.names[variable] = name = self.variables[variable]
        if variable.vector and self.speller.is_wide(dtype):
            self.names[variable] = self.speller.call("join", dtype, True, name)
            kind, text = f"{c_type(dtype)}p", self.speller.call("split", dtype, True, text)
        self._line(f"{kind} " * declares + f"{name} = {text};")

    def _nested(self, head: str, body: ir.Block, *first: str | Binding) -> None:
        self._line(f"{head} {{")
        self.depth += 1
        for line in first:
            self._line(line)
        self._block(body)
        self.depth -= 1
        self._line("}")

    def _from_index(self, result: ir.Register, index: Size) -> None:
        lane = ir.lane_of(index)
        if lane is None:
            self._define(result, f"({self.indices.spell_value(index)})")
        elif index == lane.expr and lane.count == self.kernel.lanes:
            self._define(result, self.speller.cast("LANES", INT32, INT64, True))
        elif lane.count == self.kernel.lanes and (step := _lane_stride(index, lane)) is not None:
            # Lane by lane would go through memory, and stall the load that follows.
            sizes = index - step * lane.expr, step
            first, gap = (self.speller.splat(self.indices.spell_value(x), INT64) for x in sizes)
            self._define(result, f"({first} + {gap} * CONVERT(LANES, i64v))")
        else:
            self.names[result] = self._lane_by_lane("i64v", index, self.indices.spell_value(index))

    def _load(self, result: ir.Register, buffer: ir.Buffer, offset: Size, mask: str | None) -> None:
        dtype, lane = in_memory(buffer.dtype), ir.lane_of(offset)
        if result.dtype != buffer.dtype:
            dtype, value = result.dtype, self._load_words(buffer, offset)
        elif lane is None:
            value = self._element_at(buffer, offset)
        elif (
            _lane_stride(offset, lane) in (2, -1, -2)
            and lane.count == self.kernel.lanes
            and not mask
        ):
            value = self._load_shuffled(buffer, offset, lane)
        elif _lane_stride(offset, lane) != 1:
            value = self._lane_by_lane(
                c_type(dtype, True), offset, self._element_at(buffer, offset), mask
            )
        else:
            value = self._move("load", buffer, offset, lane, mask)
        self._define(result, self.speller.cast(value, dtype, result.dtype, result.vector))

    def _is_by_element(self, product: ir.Compute) -> bool:
        """Whether an instruction takes its first factor as a scalar, with no broadcast."""
        (first, *_), result = product.operands, product.result
        name = f"{product.function}_by_element_{c_type(result.dtype, result.vector)}"
        is_loaded = not first.vector and not isinstance(first, ir.Immediate)
        return is_loaded and name in self.speller.isa.instructions

    def _load_words(self, buffer: ir.Buffer, offset: Size) -> str:
        lane, step = ir.lane_of(offset), 4 // buffer.dtype.itemsize
        if lane is None:
            return f"WORD_AT({self._address(buffer, offset)})"
        if _lane_stride(offset, lane) != step:
            return self._lane_by_lane("i32v", offset, f"WORD_AT({self._address(buffer, offset)})")
        first = f"(const i32 *)({self._address(buffer, offset - step * lane.expr)})"
        if lane.count == self.kernel.lanes:
            return self.speller.call("load", INT32, True, first)
        return self.speller.call("load_first", INT32, True, first, self.indices.spell(lane.count))

    def _load_shuffled(self, buffer: ir.Buffer, offset: Size, lane: ir.Lane) -> str:
        """Every other element, or backwards: from the vectors at the two ends of their span."""
        lanes, step = self.kernel.lanes, int(_lane_stride(offset, lane) or 0)
        reach = abs(step) * (lanes - 1) + 1
        low = offset - step * lane.expr + min(0, step * (lanes - 1))
        ends = (
            self._move("load", buffer, low + n + lane.expr, lane, None) for n in (0, reach - lanes)
        )
        places = (step * n - min(0, step * (lanes - 1)) for n in range(lanes))
        picks = (str(n if n < lanes else n + 2 * lanes - reach) for n in places)
        return f"SHUFFLE({', '.join([f'i{8 * buffer.dtype.itemsize}v', *ends, *picks])})"

    def _store(self, buffer: ir.Buffer, offset: Size, value: ir.Register, mask: str | None) -> None:
        dtype, lane = in_memory(buffer.dtype), ir.lane_of(offset)
        text = self.speller.cast(self._value(value, bool(lane)), value.dtype, dtype, bool(lane))
        if lane is None:
            self._line(f"{self._element_at(buffer, offset)} = {text};")
        elif _lane_stride(offset, lane) != 1:
            name = self.indices.fresh("v")
            self._line(f"const {c_type(dtype, True)} {name} = {text};")
            each = self._each_lane(offset, mask)
            self._line(f"{each} {self._element_at(buffer, offset)} = {name}[lane];")
        else:
            self._line(f"{self._move('store', buffer, offset, lane, mask, text)};")

    def _atomic(self, atomic: ir.Atomic) -> None:
        """Its result always has a line of its own, so that it runs once, and in its place."""
        kind, name = c_type(atomic.result.dtype), self.indices.fresh("s")
        address = f"({kind} *)({self._address(atomic.buffer, atomic.offset)})"
        operands, order = [self._name(x) for x in atomic.operands], "__ATOMIC_SEQ_CST"
        if atomic.function == "cas":
            value, expected = operands
            self._line(f"{kind} {name} = {expected};")
            arguments = f"{address}, &{name}, {value}, 0, {order}, {order}"
            self._line(f"__atomic_compare_exchange_n({arguments});")
        else:
            builtin = _ATOMICS.get(atomic.function, f"fetch_{atomic.function}")
            arguments = ", ".join([address, *operands, order])
            self._line(f"const {kind} {name} = __atomic_{builtin}({arguments});")
        self.names[atomic.result] = name

    def _is_whole(self, store: ir.Store) -> bool:
        """Whether it writes a full vector of neighbouring elements."""
        lane = ir.lane_of(store.offset)
        if lane is None or store.mask:
            return False
        return lane.count == self.kernel.lanes and _lane_stride(store.offset, lane) == 1

    def _store_packed(self, stores: Sequence[ir.Store]) -> None:
        def call(helper: str, *arguments: str) -> str:
            return self.speller.call(helper, INT32, True, *arguments)

        a, b, c, d = ([self._name(store.value) for store in stores] * 2)[:4]
        name = self.indices.fresh("v")
        self._line(
            f"const i32v {name} = {call('pack_again', call('pack', a, b), call('pack', c, d))};"
        )
        for number, store in enumerate(stores):
            lane = ir.lane_of(store.offset)
            assert lane is not None
            address = self._address(store.buffer, store.offset - lane.expr)
            self._line(f"{call('store_quarter', address, name, str(number))};")

    def _move(
        self,
        verb: str,
        buffer: ir.Buffer,
        offset: Size,
        lane: ir.Lane,
        mask: str | None,
        *value: str,
    ) -> str:
        """A load or a store of neighbouring elements."""
        arguments = [self._address(buffer, offset - lane.expr)]
        if mask:
            verb += "_where"
            arguments.append(mask)
        elif lane.count != self.kernel.lanes:
            verb += "_first"
            arguments.append(self.indices.spell(lane.count))
        return self.speller.call(verb, in_memory(buffer.dtype), True, *arguments, *value)

    def _lane_by_lane(self, kind: str, index: Size, element: str, mask: str | None = None) -> str:
        name = self.indices.fresh("v")
        self._line(f"{kind} {name} = {{0}};")
        self._line(f"{self._each_lane(index, mask)} {name}[lane] = {element};")
        return name

    def _each_lane(self, index: Size, mask: str | None) -> str:
        lane = ir.lane_of(index)
        assert lane is not None
        is_simple = isinstance(lane.count, int) and _lane_stride(index, lane) is not None
        loop = f"{'UNROLLED ' * is_simple}FOR_LANES({self.indices.spell(lane.count)})"
        return f"{loop} if ({mask}[lane])" if mask else loop

    def _address(self, buffer: ir.Buffer, offset: Size) -> str:
        pointer, rest = self.indices.split(self.names[buffer], _element(buffer), offset)
        return pointer if rest == 0 else f"{pointer} + {self.indices.spell(rest)}"

    def _element_at(self, buffer: ir.Buffer, offset: Size) -> str:
        pointer, rest = self.indices.split(self.names[buffer], _element(buffer), offset)
        return f"{pointer}[{self.indices.spell(rest)}]"

    def _name(self, register: ir.Register) -> str:
        if isinstance(register, ir.Immediate):
            return c_number(register.value, register.dtype)
        return self.names[register]

    def _value(self, register: ir.Register, as_vector: bool = False) -> str:
        if self.latest and self.latest[0] is register:
            text, self.latest = self.latest[1], None
            self.lines.pop()
        else:
            text = self._name(register)
        needs_splat = as_vector and not register.vector
        return self.speller.splat(text, register.dtype) if needs_splat else text

    def _copy(self, register: ir.Register) -> str:
        """A name that keeps the register's present value."""
        text, name = self._value(register), self.indices.fresh("at")
        self._line(f"const {c_type(register.dtype, register.vector)} {name} = {text};")
        return name

    def _define(self, result: ir.Register, text: str) -> None:
        name = self.names[result] = self.indices.fresh("v" if result.vector else "s")
        self._line(f"const {c_type(result.dtype, result.vector)} {name} = {text};")
        if self.uses[result] == 1 and len(text) <= _LONGEST_NESTED:
            self.latest = result, text

    def _line(self, line: str | Binding) -> None:
        self.lines.append((self.depth, line))
        self.latest = None


def _element(buffer: ir.Buffer) -> str:
    return c_type(in_memory(buffer.dtype))


def _lane_stride(offset: Size, lane: ir.Lane) -> Size | None:
    """The distance between the addresses of neighbouring lanes, if it is always the same."""
    is_gather = any(isinstance(s, ir.Varying) and s is not lane for s in symbols(offset))
    return None if is_gather else stride(offset, lane)
