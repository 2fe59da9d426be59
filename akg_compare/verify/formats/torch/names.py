"""Finding the tensors, numbers, texts and objects in what a torch file holds, and naming them.

The first walk follows containers and attributes in the file's order. The second follows every
reference, shortest path first, and takes the tensors that the first did not reach. So no tensor is
lost, and one that an object merely points back to gets no second name.
"""

import enum
import functools
from collections import Counter, deque
from collections.abc import Iterator

from akg_compare.verify.formats.tensors import Unread, UnreadableError
from akg_compare.verify.formats.torch.inert_pickle import DICT, SET, Name, Pickled, Placeholder
from akg_compare.verify.formats.torch.pickled_arrays import TYPE_NAMES, masked_parts
from akg_compare.verify.formats.torch.pickled_objects import Digests, is_short, text_of
from akg_compare.verify.formats.torch.script import unnumbered
from akg_compare.verify.formats.torch.stand_ins import ORDERED_DICT
from akg_compare.verify.formats.torch.tensors import TORCH_TENSORS, is_number, is_tensor

MAX_NESTING = 64
MAX_ENTRIES = 1_000_000
MAX_NAME_CHARACTERS = 100_000_000  # of all names and spelled objects together
TOP = "(top level)"

_CONTAINERS = (DICT, ORDERED_DICT, "collections.defaultdict", "collections.Counter")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_UNSAVED = "_non_persistent_buffers_set"
_ATOMS = (str, int, float, complex, Name)
Path = tuple[object, ...]


class _Role(enum.Enum):
    ITEM = enum.auto()  # of a container: numbers count too
    FIELD = enum.auto()  # of an object: only tensors count
    KEY = enum.auto()  # one that a name cannot spell: it is compared whole
    OTHER = enum.auto()  # for the second walk
    EXTRA = enum.auto()  # for the second walk, and no part of a state dict


# The key None adds nothing to the name.
Entry = tuple[object, Pickled, _Role]


class _Key:
    """A dict's key that is not text. It is spelled out if that is short, or else numbered."""

    def __init__(self, key: object, position: int) -> None:
        self._key, self._position = key, position

    def __str__(self) -> str:
        key = self._key
        if isinstance(key, Name):
            return key.text
        return str(key) if is_short(key, 2) else f"#{self._position}"


class Names:
    """What a file holds. `extras` are the leaves and objects that a state dict would not have."""

    def __init__(self, content: object, root: Path = ()) -> None:
        self.leaves: dict[str | None, Pickled] = {}
        self.texts: dict[str, str | bytes | None] = {}
        self.unread: dict[str, Unread] = {}
        self._objects: list[tuple[str, Pickled]] = []
        self.extras: list[str] = []
        self._content = content
        self._open: set[int] = set()
        self._in_cycles: set[int] = set()
        self._taken: dict[int, list[str]] = {}
        self._plain_names: set[str | None] = set()
        self._repeats: Counter[str | None] = Counter()
        self._entries = self._characters = 0
        # A dry run counts the entries. It enters a shared container once, so it is always quick.
        self._counts: dict[tuple[int, bool], int] | None = {}
        self._walk(content, root, 0, True)
        self._counts, self._entries, self._in_cycles = None, 0, set()
        self._walk(content, root, 0, True)
        self._entries = 0
        self._take_the_rest(content, root)
        self._entries = 0
        self._digest_objects()
        if None in self.leaves and len(self.leaves) > 1:
            self.leaves = {TOP if name is None else name: n for name, n in self.leaves.items()}

    def unused(self, wanted: str) -> str:
        """Return a name that no text or object has yet."""
        name = wanted
        while name in self.texts or name in self.unread:
            self._repeats[wanted] += 1
            name = f"{wanted}#{self._repeats[wanted] + 1}"
        return name

    @functools.cached_property
    def _holders(self) -> set[int]:
        return _holders_in(self._content)

    def _walk(self, node: Pickled, path: Path, depth: int, is_plain: bool) -> bool:
        """Say whether the walk led back up. `is_plain`: only containers lead here."""
        counts = self._counts
        if is_tensor(node) or (is_plain and is_number(node)):
            if counts is None:
                self._take(node, path, is_plain)
            return False
        if is_plain:
            if counts is None and not _is_container(node):
                self._note(node, path)
            if not isinstance(node, list | tuple | Placeholder):
                return False
        elif id(node) not in self._holders or depth >= MAX_NESTING:
            return False
        elif id(node) in self._open or id(node) in self._in_cycles:
            return True
        if id(node) in self._open or depth >= MAX_NESTING:
            raise self._too_large()
        if counts and (id(node), is_plain) in counts:
            self._count(counts[id(node), is_plain])
            return False
        self._open.add(id(node))
        leads_back, before = False, self._entries
        for key, value, role in self._entries_of(node):
            if role is _Role.ITEM or role is _Role.FIELD:
                inner = path if key is None else (*path, key)
                leads_back |= self._walk(value, inner, depth + 1, is_plain and role is _Role.ITEM)
            elif role is _Role.KEY and is_plain and counts is None and not is_tensor(value):
                self._note(value, (*path, key))
        self._open.remove(id(node))
        if leads_back:  # A graph with cycles has too many paths, so its nodes are entered once.
            self._in_cycles.add(id(node))
        elif counts is not None:
            counts[id(node), is_plain] = self._entries - before
        return leads_back

    def _note(self, node: object, path: Path) -> None:
        name, text = self._name(path) or "", text_of(node)
        if text is None and node is not None:
            self._objects.append((name, node))
            return
        self._spend(0 if text is node else len(text or ""))
        self.texts[self.unused(name or TOP)] = text

    def _digest_objects(self) -> None:
        """An object's digest covers all of it but the values of its tensors, which have rows."""
        digests = Digests()
        for path, node in self._objects:
            is_attributes = is_tensor(node)
            marker = functools.partial(self._marker, f"{path}." if path else "")
            name = self.unused(f"{path or TOP}.__dict__" if is_attributes else path or TOP)
            kind = "a tensor's attributes" if is_attributes else _kind(node)
            digest = digests.of(node.states if is_attributes else node, marker)
            is_module = self._is_module(node)
            # No state dict stands for a module without tensors.
            if is_attributes or (is_module and id(node) in self._holders):
                self.extras.append(name)
            is_finite = digest is not None and digests.is_finite
            self.unread[name] = Unread(kind, digest, (is_attributes or is_module) and is_finite)

    def _marker(self, prefix: str, node: Pickled) -> tuple[str, Pickled] | None:
        if not is_tensor(node):
            return None
        # Its name inside the object stays the same when a prefix is stripped.
        names = self._taken.get(id(node), [""])
        name = next((each for each in self._counted(names) if each.startswith(prefix)), names[0])
        return f"tensor {name.removeprefix(prefix)}", _attributes_of(node)

    def _is_module(self, node: object) -> bool:
        if type(node) is not Placeholder:
            return False
        states = (*node.states[:1], *node.args[:1])
        return node.kind.startswith("__torch__.") or any(map(self._module_attributes, states))

    def _take_the_rest(self, content: object, root: Path) -> None:
        seen = {id(content)}
        pending: deque[tuple[Pickled, Path, bool]] = deque([(content, root, False)])
        while pending:
            node, path, is_extra = pending.popleft()
            if is_tensor(node) and id(node) not in self._taken:
                if len(path) > MAX_NESTING:
                    raise self._too_large()
                name = self._take(node, path, False)
                if is_extra and name is not None:
                    self.extras.append(name)
            for key, value, role in self._entries_of(node):
                if id(value) in self._holders and id(value) not in seen:
                    seen.add(id(value))
                    inner = path if key is None or len(path) > MAX_NESTING else (*path, key)
                    pending.append((value, inner, is_extra or role is _Role.EXTRA))

    def _take(self, node: object, path: Path, is_plain: bool) -> str | None:
        name = wanted = self._name(path)
        if is_plain:
            if name in self._plain_names:
                raise UnreadableError(f"has two entries with the path {name!r}; rename one")
            self._plain_names.add(name)
        # An object may hold one tensor as an item and as an attribute, or two under one name.
        while self.leaves.setdefault(name, node) is not node:
            self._repeats[wanted] += 1
            name = f"{wanted or ''}#{self._repeats[wanted] + 1}"
        self._taken.setdefault(id(node), []).append(name or "")
        if is_plain and _attributes_of(node):
            self._objects.append((name or "", node))
        return name

    def _name(self, path: Path) -> str | None:
        words = [*map(str, path)]
        self._spend(sum(map(len, words)))
        return ".".join(words) if path else None

    def _spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_NAME_CHARACTERS:
            cause = f"has names of over {MAX_NAME_CHARACTERS:,} characters in all"
            raise UnreadableError(f"{cause}; save a flat state dict")

    def _entries_of(self, node: Pickled) -> Iterator[Entry]:
        if isinstance(node, list | tuple):
            if is_tensor(node):
                return
            yield from ((key, item, _Role.ITEM) for key, item in enumerate(self._counted(node)))
        elif type(node) is not Placeholder:
            return
        elif node.kind in TORCH_TENSORS:
            if node.states:
                yield from ((None, state, _Role.EXTRA) for state in self._counted(node.states))
        elif parts := masked_parts(node):
            yield from ((key, part, _Role.FIELD) for key, part in parts.items())
        elif _is_namespace(node):
            yield from ((None, state, _Role.ITEM) for state in node.states)
        elif not is_tensor(node):
            for position, (key, value) in enumerate(self._pairs_of(node)):
                if type(key) is not str:
                    if not (isinstance(key, Name) or is_short(key, 2)):
                        yield f"#{position}.key", key, _Role.KEY
                    key = _Key(key, position)
                yield key, value, _Role.ITEM
            role = _Role.ITEM if _is_container(node) else _Role.FIELD
            yield from ((key, item, role) for key, item in enumerate(self._counted(node.items)))
            for state in self._counted(node.states):
                if id(state) in self._holders:
                    yield from self._attributes(state)
            if id(node.args) in self._holders:
                # A graph module of torch.fx has its attributes as an argument.
                if is_module := bool(self._module_attributes(node.args[0])):
                    yield from self._attributes(node.args[0])
                is_repeat = is_module or node.states or node.pairs
                yield None, node.args, _Role.OTHER if is_repeat else _Role.FIELD

    def _attributes(self, state: Pickled) -> Iterator[Entry]:
        match state:
            case (None | Placeholder(kind="builtins.dict") as own, Placeholder() as slots) if (
                slots.kind == DICT
            ):
                yield from ((None, part, _Role.FIELD) for part in (own, slots))
                return
        if not (named := self._module_attributes(state)):
            yield None, state, _Role.FIELD
            return
        # A module's tensors get the names and the order of its state dict.
        parameters, buffers, modules = (named[part] for part in _MODULE_PARTS)
        listed = named[_UNSAVED].items if type(named.get(_UNSAVED)) is Placeholder else ()
        unsaved = {name for name in self._counted(listed) if _is_attribute(name)}
        yield None, parameters, _Role.FIELD
        for key, value in self._pairs_of(buffers):
            if _is_attribute(key):
                yield key, value, _Role.EXTRA if key in unsaved else _Role.FIELD
        yield None, modules, _Role.FIELD
        yield None, state, _Role.EXTRA

    def _module_attributes(self, state: object) -> dict[str, Pickled]:
        """Return the entries of a dict if they are those of a `torch.nn.Module`."""
        pairs = self._pairs_of(state) if type(state) is Placeholder and state.kind == DICT else ()
        named = {key: value for key, value in pairs if _is_attribute(key)}
        return named if all(type(named.get(part)) is Placeholder for part in _MODULE_PARTS) else {}

    def _pairs_of(self, node: Placeholder) -> Pickled:
        pairs = self._counted(node.pairs)
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError("its pickle has a key without a value")
        return pairs

    def _counted(self, entries: Pickled) -> Pickled:
        self._count(len(entries))
        return entries

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > MAX_ENTRIES:
            raise self._too_large()

    def _too_large(self) -> Exception:
        over = f"deeper than {MAX_NESTING} levels or has more than {MAX_ENTRIES:,} entries"
        return UnreadableError(f"contains itself, nests {over}; save a flat state dict")


def _is_container(node: object) -> bool:
    """Whether its entries are all that there is to it."""
    if type(node) is not Placeholder:
        return isinstance(node, list | tuple)
    match node.states:
        # A state dict notes the version of each module's class.
        case [] | [Placeholder(kind="builtins.dict", pairs=[] | [("_metadata", _)])]:
            has_entries = bool(node.pairs or node.items) and not node.args and node.kind != SET
            if node.kind in _CONTAINERS or has_entries:
                return True
    return _is_namespace(node) or bool(masked_parts(node))


def _is_namespace(node: Placeholder) -> bool:
    is_bare = len(node.states) < 2 and not (node.args or node.items or node.pairs)
    return node.kind in _NAMESPACES and is_bare


def _kind(node: object) -> str:
    kind = node.kind if type(node) is Placeholder else type(node).__name__
    return TYPE_NAMES.get(kind, unnumbered(kind)).removeprefix("builtins.")


def _attributes_of(tensor: object) -> list[Pickled]:
    """Return the states of a torch tensor that hold anything."""
    if type(tensor) is not Placeholder or tensor.kind not in TORCH_TENSORS:
        return []
    return [each for each in tensor.states if getattr(each, "pairs", each)]


def _is_attribute(key: object) -> bool:
    return type(key) is str and is_short(key)


def _holders_in(content: object) -> set[int]:
    """Return the ids of the tensors, and of all that lead to one."""
    referrers: dict[int, list[int]] = {id(content): []}
    pending: list[Pickled] = [content]
    found = []
    parts: Pickled
    while pending:
        node = pending.pop()
        if is_tensor(node):
            found.append(id(node))
            parts = (node.states,) if getattr(node, "kind", None) in TORCH_TENSORS else ()
        elif type(node) is Placeholder:
            parts = node.args, node.items, node.pairs, node.states
        else:
            parts = node if isinstance(node, list | tuple) else ()
        for part in parts:
            if part and not isinstance(part, _ATOMS):
                if id(part) not in referrers:
                    referrers[id(part)] = []
                    pending.append(part)
                referrers[id(part)].append(id(node))
    holders = set(found)
    while found:
        for referrer in referrers[found.pop()]:
            if referrer not in holders:
                holders.add(referrer)
                found.append(referrer)
    return holders
