"""A biaffine dependency parser (Dozat and Manning, 2017) and a tagger, over a BiLSTM or a pretrained transformer."""

from __future__ import annotations

from functools import partial

import torch
from lemmas import lemmas_of, rules_of
from torch import Tensor, nn

from bucketdata import Batch, CoNLL, Derived, Field, LabelField, SubwordField, TransformerTokenizer

TAGGED = ('LEMMA', 'UPOS', 'XPOS', 'FEATS')
TAG_WEIGHT = 0.5


def make_transform(encoder: str | None = None, tags: bool = True, spaces: bool = False) -> CoNLL:
    """Position 0 stands for the root, in every field but the tags."""
    if encoder is None:
        words = Field('words', pad='<pad>', unk='<unk>', bos='<bos>', lower=True)
        form = words, SubwordField('chars', pad='<pad>', unk='<unk>', bos='<bos>', fix_len=20, distinct=True)
    else:
        form = (TransformerTokenizer(encoder).encoder('words', root=True, spaces=spaces),)
    targets = {
        'HEAD': Field('arcs', bos='<bos>', use_vocab=False, fn=CoNLL.get_arcs),
        'DEPREL': Field('rels', bos='<bos>'),
    }
    if tags:
        # A treebank may lack any of these columns. In FEATS, _ is also the label of a word without features.
        targets['LEMMA'] = Derived(LabelField('lemmas', ignore='_'), rules_of, reads=['FORM'], write=lemmas_of)
        targets['UPOS'] = LabelField('upos', ignore='_')
        targets['XPOS'] = LabelField('xpos', ignore='_')
        targets['FEATS'] = LabelField('feats')
    return CoNLL(FORM=form, **targets, targets=targets)


class BiLSTM(nn.Module):
    """Reverses each row within its own length, which ignores padding as packing does but is far faster on a CPU."""

    def __init__(self, n_in: int, n_hidden: int) -> None:
        super().__init__()
        self.forwards, self.backwards = (nn.LSTM(n_in, n_hidden, batch_first=True) for _ in range(2))

    def forward(self, x: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(len(x), device=x.device)[:, None]
        mirrored = (lens[:, None] - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
        return self.forwards(x)[0], self.backwards(x[rows, mirrored])[0][rows, mirrored]


class RecurrentEncoder(nn.Module):
    def __init__(
        self, words: Field, chars: SubwordField, n_embed: int = 100, n_hidden: int = 200, dropout: float = 0.25
    ) -> None:
        super().__init__()
        self.n_out, self.unk, self.pad = 2 * n_hidden, words.unk_index, chars.pad_index
        self.words, self.chars = nn.Embedding(len(words.vocab), n_embed), nn.Embedding(len(chars.vocab), 50)
        nn.init.normal_(self.words.weight, std=0.1)
        self.speller = BiLSTM(50, n_embed // 2)
        self.layers = nn.ModuleList([BiLSTM(2 * n_embed, n_hidden), BiLSTM(2 * n_hidden, n_hidden)])
        self.dropout = nn.Dropout(dropout)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The words for tagging, and for parsing. Tags come from the lower layer, which costs the parser nothing."""
        words, chars, lens = batch.fields['words'], batch.fields['chars'], batch.lens
        if self.training:
            words = words.masked_fill(torch.rand(words.shape, device=words.device) < 0.15, self.unk)
        x = torch.cat((self.words(words), self.spell(*chars)), dim=-1)
        lower = self.dropout(torch.cat(self.layers[0](self.dropout(x), lens), dim=-1))
        return lower, self.dropout(torch.cat(self.layers[1](lower, lens), dim=-1))

    def spell(self, spellings: Tensor, index: Tensor) -> Tensor:
        """Each distinct spelling in the batch is read once."""
        lens = spellings.ne(self.pad).sum(1).clamp(min=1)
        forwards, backwards = self.speller(self.chars(spellings), lens)
        vectors = torch.cat((forwards[torch.arange(len(lens)), lens - 1], backwards[:, 0]), dim=-1)
        return vectors[index]


class PretrainedEncoder(nn.Module):
    """A word is its first piece."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.transformer = AutoModel.from_pretrained(name)
        # Unused parameters would stall DistributedDataParallel.
        if getattr(self.transformer, 'pooler', None) is not None:
            self.transformer.pooler = None
        self.n_out = self.transformer.config.hidden_size

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pieces = batch.fields['words']
        words = pieces.to_words(self.transformer(**pieces).last_hidden_state)
        return words, words


class BiaffineParser(nn.Module):
    def __init__(self, transform: CoNLL, encoder: str | None, n_arc: int = 256, n_rel: int = 64) -> None:
        super().__init__()
        self.encoder = RecurrentEncoder(*transform.FORM) if encoder is None else PretrainedEncoder(encoder)
        self.sizes = [n_arc, n_arc, n_rel, n_rel]
        self.project = nn.Sequential(nn.Linear(self.encoder.n_out, sum(self.sizes)), nn.LeakyReLU(0.1), nn.Dropout(0.2))
        self.arc_weight = nn.Linear(n_arc, n_arc)
        self.rel_weight = nn.Linear((n_rel + 1) ** 2, len(transform.DEPREL.vocab), bias=False)
        nn.init.zeros_(self.arc_weight.weight)
        tags = filter(None, (getattr(transform, column) for column in TAGGED))
        self.tags = {field.name: field for field in tags if field.labels}
        self.taggers = nn.ModuleDict(
            {name: nn.Linear(self.encoder.n_out, len(field.labels)) for name, field in self.tags.items()}
        )

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the words and over all that they are labelled with."""
        arcs, rels = batch.fields['arcs'], batch.fields['rels']
        mask = self.word_mask(batch) & arcs.ge(0)
        to_tag, to_parse = self.encoder(batch)
        arc_scores, dependents, heads = self.score_arcs(to_parse, batch)
        rel_scores = self.score_rels(dependents, heads, arcs, mask)
        loss = partial(nn.functional.cross_entropy, reduction='sum')
        is_word = batch.mask[:, 1:]
        words = to_tag[:, 1:][is_word]
        tag_loss = sum(loss(tagger(words), batch.fields[name][is_word]) for name, tagger in self.taggers.items())
        return loss(arc_scores[mask], arcs[mask]) + loss(rel_scores, rels[mask]) + TAG_WEIGHT * tag_loss

    def word_mask(self, batch: Batch) -> Tensor:
        """[B, 1 + words], true for words and false for the root and the padding."""
        mask = batch.mask
        mask[:, 0] = False
        return mask

    def score_arcs(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """[B, dependent, head] scores, and the two views of each word that `score_rels` takes."""
        may_head = self.word_mask(batch)
        arc_dependents, arc_heads, dependents, heads = self.project(x).split(self.sizes, -1)
        scores = self.arc_weight(arc_dependents) @ arc_heads.mT
        may_head[:, 0] = True
        return scores.masked_fill(~may_head[:, None], -1e9), dependents, heads

    def score_rels(self, dependents: Tensor, heads: Tensor, arcs: Tensor, mask: Tensor) -> Tensor:
        """[words, relations], for the given arcs only."""
        heads = heads[torch.arange(len(arcs), device=arcs.device)[:, None], arcs]
        left, right = (nn.functional.pad(x[mask], (0, 1), value=1.0) for x in (dependents, heads))
        return self.rel_weight((left[:, :, None] * right[:, None]).flatten(1))
