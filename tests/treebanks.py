"""A small treebank that has all that CoNLL-U allows, and the official tools."""

import subprocess
import sys

import conllu


def tabbed(text):
    return ''.join(line if line.startswith('#') else line.replace(' ', '\t') for line in text.splitlines(True))


TREEBANK = tabbed("""\
# newdoc id = owls
# sent_id = 1
# genre = news
# text = Owls don't sleep.
1 Owls owl NOUN NNS Number=Plur 4 nsubj 4:nsubj Entity=animal
2-3 don't _ _ _ _ _ _ _ _
2 do do AUX VBP Mood=Ind|Tense=Pres 4 aux 4:aux _
3 n't not PART RB _ 4 advmod 4:advmod _
4 sleep sleep VERB VB VerbForm=Inf 0 root 0:root SpaceAfter=No|Gloss=rest
5 . . PUNCT . _ 4 punct 4:punct _

# sent_id = 2
# text = They eat mice, bats moths
1 They they PRON PRP Case=Nom|Number=Plur 2 nsubj 2:nsubj _
2 eat eat VERB VBP _ 0 root 0:root _
3 mice mouse NOUN NNS Number=Plur 2 obj 2:obj SpaceAfter=No
4 , , PUNCT , _ 5 punct 5.1:punct _
5 bats bat NOUN NNS Number=Plur 2 conj 5.1:nsubj _
5.1 eat eat VERB VBP _ _ _ 2:conj CopyOf=2
6 moths moth NOUN NNS Number=Plur 5 orphan 5.1:obj Entity=animal

# newdoc id = rain
# sent_id = 3
# genre = weather
# text = It's wet
1 It it PRON PRP Case=Nom 3 nsubj 3:nsubj SpaceAfter=No
2 's be AUX VBZ _ 3 cop 3:cop _
3 wet wet ADJ JJ Degree=Pos 0 root 0:root _

""")


def treebank_in(corpora, name):
    return next(corpora.glob('conllu/UD_English-EWT/*dev.conllu' if name == 'EWT' else f'conllu/UD_{name}*/*.conllu'))


def by_oracle(path):
    """The sentences as the `conllu` package reads them, with every cell as a string."""
    parsers = dict.fromkeys(conllu.parser.DEFAULT_FIELDS, lambda line, i: line[i])
    with open(path, encoding='utf-8') as file:
        return list(conllu.parse_incr(file, field_parsers=parsers))


def words_of(sentence):
    return [token for token in sentence if token['id'].isdigit()]


def assert_valid(path, level=2):
    command = [f'{sys.prefix}/bin/udvalidate', '--lang', 'ud', '--level', str(level), path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and 'PASSED' in result.stderr, result.stderr[:3000]


def scores(gold, predicted):
    """Each metric's F1, by the official scorer."""
    command = [f'{sys.prefix}/bin/udeval', '-v', gold, predicted]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    return {cells[0].strip(): float(cells[3]) for cells in (line.split('|') for line in lines)}
