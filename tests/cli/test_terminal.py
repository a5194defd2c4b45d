import logging

from medpriv.cli.terminal import console, progress_bars, say, show_table
from tests.helpers import medpriv

NAME = "a\x1b]0;title\x07\x9b2J\u202eü"


def test_escape_codes_in_names_never_reach_the_terminal(tmp_path, capsys, caplog):
    say(NAME)
    show_table([{"Scan": NAME}])
    with progress_bars() as progress:
        progress(NAME, 1, 1)
    logging.getLogger("medpriv").warning("%s", tmp_path / NAME)
    assert medpriv("ledger", tmp_path / NAME) == medpriv("keys", tmp_path / NAME) == 2
    shown = "".join([*capsys.readouterr(), *caplog.messages])
    assert shown.count(r"a\x1b]0;title\x07\x9b2J\u202eü") == 6
    assert not {*"\x1b\x07\x9b\u202e"} & {*shown}


def test_a_narrow_table_cuts_no_name_short(monkeypatch, capsys):
    monkeypatch.setattr(console, "_width", 40)
    names, numbers = ["Klinikum_Nord", "Klinikum_Sued"], dict.fromkeys("ABCDEFG", "0.123")
    show_table([{"Site": name} | numbers for name in names])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "0.1" in line]
    assert rows == [[name, *numbers.values()] for name in names]
