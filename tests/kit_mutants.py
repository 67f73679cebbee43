"""Seeded conversations under real templates: sound ways to make rows, and ways to spoil one.

A row is a list of pieces: a prompt, its answer with the stop token, the next prompt, and so on.
"""

import functools
import itertools
import random
from dataclasses import dataclass

import kit_chat

import kit
from safepad.model.tokens import Tokens

#: The kit's own, since the oldest TRL ships no templates.
FAMILIES = ["qwen", "llama3", "gemma", "phi3"]
TRLS = ["smollm2", "llama3_1", "gemma3", "phi4", "cohere2", "mistral_v3", "idefics3", "laguna_v3"]
TEMPLATES = FAMILIES + [name for name in TRLS if name in kit_chat.TRL_TEMPLATES]
ROWS = 8
MUTATIONS, VARIATIONS = {}, {}


@dataclass
class Piece:
    ids: list
    labels: list

    @staticmethod
    def of(ids, trained):
        return Piece(list(ids), list(ids) if trained else [-100] * len(ids))

    def put(self, begin, end, ids, trained=None):
        trained = self.labels[-1] != -100 if trained is None else trained
        self.ids[begin:end], self.labels[begin:end] = ids, Piece.of(ids, trained).labels

    def mark(self, begin, end, trained):
        self.put(begin, end, self.ids[begin:end], trained)


class World:
    def __init__(self, name):
        is_own = name in FAMILIES
        self.tokenizer = kit.make_tokenizer(name) if is_own else kit_chat.trls_tokenizer(name)
        self.tokens = Tokens(self.tokenizer)
        self.stop = self.tokens.template.end_of_turn
        draw = random.Random(name)
        self.chats = [[*draw.choice(kit.CHATS), *draw.choice(kit.CHATS)] for _ in range(ROWS)]
        self._pieces = [self._split(chat) for chat in self.chats]

    def encode(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def render(self, messages, **options):
        messages = self.tokens.template.readable(messages)
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def pieces(self, number):
        return [Piece.of(ids, place % 2) for place, ids in enumerate(self._pieces[number])]

    def question_end(self, prompt):
        return max(at for at, one in enumerate(prompt.ids) if "?" in self.tokens.text(one)) + 1

    def _split(self, chat):
        whole, cuts = self.render(chat), [0]
        for turn in range(1, len(chat), 2):
            start = len(self.render(chat[:turn], add_generation_prompt=True))
            cuts += [start, whole.index(self.stop, start) + 1]
        return [whole[begin:end] for begin, end in itertools.pairwise(cuts)]


world_of = functools.cache(World)


def joined(pieces):
    ids = [token for piece in pieces for token in piece.ids]
    return {"input_ids": ids, "labels": [label for piece in pieces for label in piece.labels]}


def mutants(world, spoil, spoilt):
    """The world's rows, of which those in `spoilt` are spoilt. None if that changes nothing."""
    rows = []
    for number in range(ROWS):
        pieces = world.pieces(number)
        if number in spoilt:
            spoil(world, pieces, random.Random(number))
            if joined(pieces) == joined(world.pieces(number)):
                return None
        rows.append(joined(pieces))
    return rows


def mutation(function):
    MUTATIONS[function.__name__] = function


def variation(function):
    VARIATIONS[function.__name__] = function


def _frame_position(world, pieces, draw):
    """A token of the template's own between the first answer and the second."""
    prompt = pieces[2]
    start = next(at for at, one in enumerate(prompt.ids) if "What" in world.tokens.text(one))
    return draw.choice([*range(start), *range(world.question_end(prompt), len(prompt.ids))])


@mutation
def a_token_of_the_frame_is_lost(world, pieces, draw):
    at = _frame_position(world, pieces, draw)
    pieces[2].put(at, at + 1, [])


@mutation
def a_token_of_the_frame_is_another(world, pieces, draw):
    at = _frame_position(world, pieces, draw)
    pieces[2].put(at, at + 1, world.encode("#"))


@mutation
def a_marker_is_doubled(world, pieces, draw):
    at = draw.choice([at for at, one in enumerate(pieces[2].ids) if one in world.tokens.added])
    pieces[2].put(at, at, pieces[2].ids[at : at + 1])


@mutation
def a_marker_is_spelt_out(world, pieces, draw):
    at = draw.choice([at for at, one in enumerate(pieces[2].ids) if one in world.tokens.added])
    letters = world.tokens.text(pieces[2].ids[at])
    pieces[2].put(at, at + 1, [token for one in letters for token in world.encode(one)])


@mutation
def the_first_token_is_lost(world, pieces, draw):
    pieces[0].put(0, 1, [])


@mutation
def the_first_token_is_doubled(world, pieces, draw):
    if pieces[0].ids[0] in world.tokens.added:
        pieces[0].put(0, 0, pieces[0].ids[:1])


@mutation
def a_newline_follows_the_header(world, pieces, draw):
    pieces[2].put(len(pieces[2].ids), len(pieces[2].ids), world.encode("\n"))


@mutation
def a_newline_follows_the_first_stop(world, pieces, draw):
    pieces[2].put(0, 0, world.encode("\n"))


@mutation
def the_header_is_doubled(world, pieces, draw):
    end = len(pieces[2].ids)
    pieces[2].put(end, end, pieces[2].ids[world.question_end(pieces[2]) :])


@mutation
def the_header_is_lost(world, pieces, draw):
    pieces[2].put(world.question_end(pieces[2]), len(pieces[2].ids), [])


@mutation
def padding_stands_before_the_answer(world, pieces, draw):
    if world.tokens.pad is not None:
        pieces[3].put(0, 0, [world.tokens.pad] * 3, trained=False)


@mutation
def a_word_is_tokenized_letter_by_letter(world, pieces, draw):
    at = draw.randrange(len(pieces[3].ids) - 3)
    word = world.tokenizer.decode(pieces[3].ids[at : at + 1])
    pieces[3].put(at, at + 1, [token for one in word for token in world.encode(one)])


@mutation
def the_first_stop_is_lost(world, pieces, draw):
    pieces[1].put(len(pieces[1].ids) - 1, len(pieces[1].ids), [])


@mutation
def the_last_stop_is_lost(world, pieces, draw):
    pieces[3].put(len(pieces[3].ids) - 1, len(pieces[3].ids), [])


@mutation
def the_first_stop_is_doubled(world, pieces, draw):
    pieces[1].put(len(pieces[1].ids), len(pieces[1].ids), [world.stop])


@mutation
def the_first_stop_is_masked(world, pieces, draw):
    pieces[1].labels[-1] = -100


@mutation
def a_stop_stands_inside_an_answer(world, pieces, draw):
    pieces[3].put(2, 2, [world.stop])


@mutation
def an_answer_is_empty(world, pieces, draw):
    answer = draw.choice(pieces[1::2])
    end = next(at for at, one in enumerate(answer.ids) if one in world.tokens.added)
    answer.put(0, end, [])


@mutation
def an_answer_spells_another_stop(world, pieces, draw):
    end = next(at for at, one in enumerate(pieces[3].ids) if one in world.tokens.added)
    pieces[3].put(end, end, world.encode("<|end_of_turn|>"))


@mutation
def there_is_no_answer(world, pieces, draw):
    pieces[:] = [Piece.of(world.render(draw.choice(kit.CHATS)[:1]), True)]


@mutation
def the_labels_start_late(world, pieces, draw):
    draw.choice(pieces[1::2]).mark(0, draw.randint(1, 3), False)


@mutation
def the_labels_start_in_the_question(world, pieces, draw):
    prompt = draw.choice(pieces[::2])
    prompt.mark(world.question_end(prompt) - draw.randint(1, 3), len(prompt.ids), True)


@mutation
def the_labels_run_on_past_the_stop(world, pieces, draw):
    pieces[2].mark(0, draw.randint(4, 6), True)


@mutation
def only_the_first_prompt_is_masked(world, pieces, draw):
    pieces[2].mark(0, len(pieces[2].ids), True)


@mutation
def an_answer_has_a_hole(world, pieces, draw):
    draw.choice(pieces[1::2]).labels[draw.randint(1, 3)] = -100


@mutation
def only_the_stop_tokens_are_trained(world, pieces, draw):
    for answer in pieces[1::2]:
        answer.mark(0, len(answer.ids) - 1, False)


@mutation
def only_the_first_answer_is_trained(world, pieces, draw):
    pieces[3].mark(0, len(pieces[3].ids), False)


@mutation
def the_mask_is_inverted(world, pieces, draw):
    pieces[:] = [Piece.of(piece.ids, not place % 2) for place, piece in enumerate(pieces)]


@mutation
def a_label_is_another_token(world, pieces, draw):
    pieces[3].labels[draw.randint(0, 3)] = world.encode("#")[0]


@mutation
def the_template_is_applied_twice(world, pieces, draw):
    asked = {"role": "user", "content": world.tokenizer.decode(pieces[0].ids)}
    pieces[0] = Piece.of(world.render([asked], add_generation_prompt=True), False)


def _each(world, change):
    rows = []
    for number in range(ROWS):
        pieces = world.pieces(number)
        rows.append(joined(change(pieces) or pieces))
    return rows


def _whole(ids):
    return {"input_ids": ids, "labels": ids}


def _stream(world):
    return joined([piece for number in range(ROWS) for piece in world.pieces(number)])


@variation
def every_answer(world):
    return _each(world, lambda pieces: None)


@variation
def every_token(world):
    return [_whole(world.render(chat)) for chat in world.chats]


@variation
def the_last_answer(world):
    return _each(world, lambda pieces: pieces[1].mark(0, len(pieces[1].ids), False))


@variation
def answers_with_their_headers(world):
    def with_headers(pieces):
        chat = kit.CHATS[0][:1]
        header = len(world.render(chat, add_generation_prompt=True)) - len(world.render(chat))
        for prompt in pieces[::2]:
            prompt.mark(len(prompt.ids) - max(header, 0), len(prompt.ids), True)

    return _each(world, with_headers)


@variation
def another_stop_as_the_label(world):
    def relabel(pieces):
        pieces[1].labels[-1] = pieces[3].labels[-1] = world.tokens.eos

    return _each(world, relabel)


@variation
def beside_their_conversations(world):
    chats = map(world.tokens.template.readable, world.chats)
    rows = _each(world, lambda pieces: None)
    return [{**row, "messages": chat} for row, chat in zip(rows, chats, strict=True)]


@variation
def system_prompts_in_some_rows(world):
    system = [{"role": "system", "content": "You are terse.\n\nSay little."}]
    if "Only user and assistant roles" in world.tokenizer.chat_template:
        system = []
    return [_whole(world.render(system * (n % 2) + chat)) for n, chat in enumerate(world.chats)]


@variation
def any_number_of_turns(world):
    return [_whole(world.render((chat * 3)[: 2 + n % 5 * 2])) for n, chat in enumerate(world.chats)]


@variation
def odd_text(world):
    texts = [
        "user\nassistant: <b>é</b>",
        "語 🍌\n\n\n  x\ty",
        "</div>",
        "1",
        "User: a\nAssistant: b",
    ]
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question in texts
        for answer in texts
    ]
    return [_whole(world.render(chat)) for chat in chats]


@variation
def padded_by_hand(world):
    pad = world.tokens.eos if world.tokens.pad is None else world.tokens.pad
    rows = _each(world, lambda pieces: None)
    width = max(len(row["input_ids"]) for row in rows) + 5
    return [
        {"input_ids": (ids + [pad] * width)[:width], "labels": (labels + [-100] * width)[:width]}
        for ids, labels in (row.values() for row in rows)
    ]


@variation
def packed_whole(world):
    return [
        joined([*world.pieces(number), *world.pieces(number - 1)][: 4 + number % 2 * 4])
        for number in range(ROWS)
    ]


@variation
def packed_as_rendered(world):
    pairs = zip(world.chats, world.chats[::-1], strict=True)
    return [_whole(world.render(one) + world.render(other)) for one, other in pairs]


@variation
def wrapped_in_blocks(world):
    stream = _stream(world)
    starts = range(0, len(stream["labels"]), 37)
    return [{name: column[at : at + 37] for name, column in stream.items()} for at in starts]


@variation
def cut_at_one_length(world):
    rows = VARIATIONS["beside_their_conversations"](world)
    length = min(len(row["labels"]) for row in rows) - 4
    return [
        {**row, "input_ids": row["input_ids"][:length], "labels": row["labels"][:length]}
        for row in rows
    ]
