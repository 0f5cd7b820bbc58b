"""Each example checks itself against finite differences and stock TensorFlow."""

from examples import bilinear_sampling, soft_dtw


def test_soft_dtw(capsys):
    soft_dtw.main((9, 11, 7))
    assert "gradients match" in capsys.readouterr().out


def test_bilinear_sampling(capsys):
    bilinear_sampling.main((2, 5, 7, 9))
    assert "gradients match" in capsys.readouterr().out
