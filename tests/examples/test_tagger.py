import json
import shutil

from bucketdata import Columns, Dataset, RawField
from tests.distributed.hugging_face import letters, tagged, tiny
from tests.helpers import ROOT, run_python, write


def test_the_tagger_learns_resumes_and_writes_its_predictions(tmp_path):
    def run():
        options = ['--model', tmp_path / 'tiny', '--epochs', 6, '--batch-size', 100, '--lr', 0.02, '--save-steps', 30]
        log = run_python(ROOT / 'examples/tagging/train.py', '--train', path, '--dev', path, '--out', out, *options)
        return log.stdout, (out / 'model.safetensors').read_bytes()

    for part in (letters().tokenizer, tiny()):
        part.save_pretrained(tmp_path / 'tiny')
    lines = (''.join(f'{word}\t{"B-X" if tag == "A" else "O"}\n' for word, tag in words) for words in tagged(99, 0))
    path, out = write(tmp_path / 'x.conll', '\n'.join(lines).replace('\nh\tB-X', '\nh\tB-Y', 1)), tmp_path / 'out'
    log, weights = run()
    assert float(log.partition('Span F1 ')[2][:5]) > 90
    gold, predicted = (Dataset(Columns({1: RawField('tags')}), each).tags for each in (path, out / 'predicted.conll'))
    assert 0 < sum(map(tuple.__ne__, gold, predicted)) < 10

    earlier, last = sorted(out.glob('checkpoint-*'), key=lambda each: int(each.name.split('-')[1]))
    assert json.loads((earlier / 'bucketdata.json').read_text())['loader']['legs']
    (last / 'trainer_state.json').unlink()
    shutil.move(out / 'model.safetensors', tmp_path)
    log_again, weights_again = run()
    assert weights_again == weights and log_again.count('eval_f1') < log.count('eval_f1')
