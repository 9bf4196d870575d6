import csv
import io
import json
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rvit_deploy.batch import Found
from rvit_deploy.evaluation import read_captions
from rvit_deploy.evaluation.annotations import read_annotations, read_predictions
from rvit_deploy.evaluation.labels import classes_of, read_labels, truth_from_folders, truth_from_rows
from rvit_deploy.evaluation.records import TextFileError


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


CHARADES = "AB1 2.5 7##a café opens, slowly.\nCD2 0 3.0##a door shuts.\n"
ACTIVITYNET = {
    "AB1": {"duration": 6.9, "timestamps": [[2.5, 7]], "sentences": ["  a café opens,\nslowly."]},
    "CD2": {"duration": 9, "timestamps": [[0, 3]], "sentences": ["a door shuts."]},
}
MAD = {
    "7": {
        "movie": "AB1",
        "timestamps": [3, 6],
        "ext_timestamps": [2.5, 7],
        "sentence": "a café opens, slowly.",
    },
    "8": {"movie": "CD2", "timestamps": [1, 2], "ext_timestamps": [0, 3], "sentence": "a door shuts."},
}
QVHIGHLIGHTS = [
    {"qid": 7, "vid": "AB1", "query": "a café opens, slowly.", "relevant_windows": [[2.5, 7]]},
    {"qid": 8, "vid": "CD2", "query": "a door shuts.", "relevant_windows": [[0, 3]]},
]
QUERIES = [("AB1", "a café opens, slowly.", ((2.5, 7),)), ("CD2", "a door shuts.", ((0, 3),))]
CAPTIONS = {"a": ["a café, shut", "a door"], "17": ["rain"]}
LABELS = ["café", "tabby, tabby cat"]


def queries(path):
    return [(each.video, each.sentence, tuple(each.windows)) for each in read_annotations(path).queries]


def labels(path):
    return [each.label for each in classes_of(read_labels(path))]


FILES = [
    (queries, CHARADES, QUERIES),
    (queries, "AB1\t2.5\t7##a café opens, slowly.\nCD2  0  3 ## a door shuts.\n", QUERIES),
    (queries, "AB1\t2.5\t7\ta café opens, slowly.\nCD2\t0\t3\ta door shuts.\n", QUERIES),
    (queries, "AB1,2.5,7,a café opens, slowly.\nCD2,0,3,a door shuts.\n", QUERIES),
    (queries, "Video;Start;END;Sentence\nAB1;2.5;7;a café opens, slowly.\nCD2;0;3;a door shuts.\n", QUERIES),
    (queries, json.dumps(ACTIVITYNET), QUERIES),
    (queries, json.dumps(ACTIVITYNET, indent=1).replace("sentences", "Sentences"), QUERIES),
    (queries, json.dumps(MAD), QUERIES),
    (queries, json_lines(*QVHIGHLIGHTS), QUERIES),
    (queries, json.dumps(QVHIGHLIGHTS, indent=1), QUERIES),
    (read_captions, 'video,caption\na,"a café, shut"\n17,rain\na,a door\n', CAPTIONS),
    (read_captions, "Our clips\nCAPTION;Video ID;\na café, shut;a;\n;;\nrain;17;\na door;a;\n", CAPTIONS),
    (read_captions, "name\ttext\na\ta café, shut\nname\ttext\n17\train\na\ta door\n", CAPTIONS),
    (read_captions, 'videoid,duration,name\na,1,"a café, shut"\n17,2,rain\n5,1,\na,3,a door\n', CAPTIONS),
    (
        read_captions,
        json_lines({"Video": "a", "captions": CAPTIONS["a"]}, {"video": 17, "caption": "rain"}),
        CAPTIONS,
    ),
    (read_captions, json.dumps({"video": "a", "caption": "half of \ud83d"}), {"a": ["half of \ud83d"]}),
    (labels, "# two classes\ncafé\ntabby, tabby cat\n", LABELS),
    (labels, 'LABEL\ncafe\u0301 \n"tabby, tabby cat"\nCafé\n', LABELS),
    (labels, 'id,name\n0,café\n1,"tabby, tabby cat"\n', LABELS),
    (labels, "Label;youtube_id\ncafé;x\ncafé;y\ntabby, tabby cat;z\n", LABELS),
    (labels, json.dumps(LABELS, indent=1), LABELS),
    (labels, json.dumps(dict(enumerate(LABELS))), LABELS),
    (labels, json.dumps({label: at for at, label in enumerate(LABELS)}), LABELS),
    (labels, "Class Label\ncafé\ntabby, tabby cat\n", LABELS),
    *((labels, f"1{gap}café\n2{gap}tabby, tabby cat\n", LABELS) for gap in (" ", "\t", ", ", ";", ". ")),
    *(
        (labels, f"{header}\ncafé\ntabby, tabby cat\n", LABELS)
        for header in ("class_names", "Activity Type", "ActionLabel", "List of classes", "Kategorie", "Pets:")
    ),
    *(
        (labels, f"{header}{one}café\n{other}tabby, tabby cat\n", LABELS)
        for one, other in (("c000 ", "c001 "), ("n01440764 ", "n02123045 "), ("17\t", "4\t"), ("- ", "- "))
        for header in ("", "Nr Tier\n", "// ours\nnames:\n")
    ),
    (labels, "café 0\ntabby, tabby cat 1\n", LABELS),
    (labels, "'café',\n'tabby, tabby cat',\n", LABELS),
    (labels, json.dumps({label: str(at) for at, label in enumerate(LABELS)}), LABELS),
    (labels, 'index,mid,display_name\n0,/m/1,café\n1,/m/2,"tabby, tabby cat"\n', LABELS),
    (labels, "1 cat\n2 dog\n4 cow\n", ["cat", "dog", "cow"]),
    *(
        (labels, "\n".join(names), names)
        for names in (
            ["Formula 1", "Formula 2"],
            ["name tag", "class action"],
            ["A320 landing", "A380 take-off"],
        )
    ),
    (
        queries,
        "video;start;end;sentence\nAB1;2,5;7;a café opens, slowly.\nCD2;0;3,00;a door shuts.\n",
        QUERIES,
    ),
    (labels, "100 m sprint\n110 m hurdles\n", ["100 m sprint", "110 m hurdles"]),
    (labels, 'dance class\n"Weird Al" impression\n', ["dance class", '"Weird Al" impression']),
]
SAVES = [
    lambda text: text.encode(),
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: text.replace("\n", "\r\n").encode(),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    lambda text: text.rstrip().encode(),
]


@pytest.mark.parametrize(("read", "text", "expected"), FILES, ids=range(len(FILES)))
def test_a_file_reads_the_same_however_it_was_saved(write, read, text, expected):
    for save in SAVES:
        assert read(write(save(text))) == expected


@pytest.mark.parametrize(
    ("text", "name", "preset"),
    [
        (CHARADES, "Charades-STA", "charades"),
        (json.dumps(ACTIVITYNET), "ActivityNet-Captions", "activitynet"),
        (json.dumps(MAD), "MAD", "mad"),
        (json_lines(QVHIGHLIGHTS[0]), "QVHighlights", "charades"),
    ],
    ids=range(4),
)
def test_the_format_is_found_from_the_content(write, text, name, preset):
    annotations = read_annotations(write(text, "misleading.csv"))
    assert (annotations.format, annotations.preset) == (name, preset)


GOOD = json_lines(QVHIGHLIGHTS[0])
BAD = [
    (queries, CHARADES + "\nEF3 1 2 no mark, so\n", 4, "VIDEO START END##SENTENCE"),
    (queries, CHARADES + "EF3 1##too few\n", 3, "VIDEO START END##SENTENCE"),
    (queries, CHARADES + "EF3,1,5,2,5,x\n", 3, "VIDEO START END##SENTENCE"),
    (queries, CHARADES.replace("\n", " ", 1), 1, "is not one query"),
    (queries, CHARADES + "EF3 1 nan##x\n", 3, "end cannot hold 'nan'"),
    (queries, CHARADES + "EF3 1,5 2,5##x\n", 3, "should be a valid number"),
    (queries, CHARADES + "EF3 1 2## \n", 3, "it is empty"),
    (queries, CHARADES.encode() + "EF3 1 2##thé\n".encode("latin-1"), 3, "0xe9 is not UTF-8"),
    (queries, GOOD + GOOD[:-9] + "\n" + GOOD, 2, "not valid JSON"),
    (queries, GOOD[:-2] + "\n" + GOOD, 1, "not valid JSON"),
    (queries, GOOD[:20] + "\n" + GOOD, 1, "not valid JSON"),
    (queries, GOOD + "\n" + GOOD, 3, "qid 7 is also on line 1"),
    (queries, GOOD + GOOD.replace("7", "8") + "5\n", 3, "must be a JSON object"),
    (queries, GOOD.replace("2.5", "true"), 1, "cannot hold 'True'"),
    (queries, GOOD.replace("[[2.5, 7]]", "[2.5, 7]"), 1, "relevant_windows cannot hold 2.5"),
    (queries, GOOD.replace("relevant_", ""), 1, "no relevant_windows"),
    (queries, "\n" + json.dumps(MAD, indent=1).replace('"movie": "CD2",', ""), "'8'", "The field 'movie'"),
    (queries, json.dumps(MAD, indent=1).replace('"CD2",', '"CD2"'), 16, "not valid JSON"),
    (queries, json.dumps(MAD).replace('"8"', '"7"'), 1, "'7' is there twice"),
    (queries, json.dumps(ACTIVITYNET).replace("[[0, 3]]", "[]"), "'CD2'", "1 sentences, but 0 timestamps"),
    (queries, '{"a": {"b": 1}}', "'a'", "neither"),
    (queries, "[" * 100_000, 1, "not valid JSON"),
    (read_captions, "a.mp4,a cat\n", 1, "video,caption"),
    (read_captions, 'video,caption\na,"two\nlines"\n\nb,a cat, asleep\n', 5, "this row has 3"),
    (read_captions, "video,caption\na\n", 2, "this row has 1"),
    (read_captions, "video,caption\na,\n", 2, "caption cannot hold ''"),
    (read_captions, 'video,caption\na,x\nb,"open\nc,y\n', 3, "quotes"),
    (read_captions, "video,caption,Caption\n", 1, "twice"),
    (read_captions, '{"video": "a", "caption": "x"}\n{"video": "b"}\n', 2, "'caption' is missing"),
    (labels, "a.mp4,cat\nb.mp4,dog\n", 1, "several cells"),
    (labels, '"a","cat"\n"b","dog"\n', 1, "several cells"),
    (labels, "a.mp4, cat\nb.mp4, dog\n", 1, "several cells"),
    (labels, "cat\nclips/b.MP4 dog\n", 2, "several cells"),
    (labels, "Video Label\na cat\nb dog\n", 1, "several cells"),
    (labels, '{"video": "a"}\n', 1, "'label' is missing"),
    (labels, "Our classes\nlabel\ncat\n", 2, "a header or a class"),
    (read_captions, "videoid,name\n1.05384E+09,x\n", 2, "spreadsheet"),
    (labels, "youtube_id,label\n#NAME?,x\n", 2, "spreadsheet"),
    (labels, "cat\ndog\n```\n", 3, "no letter"),
    (labels, "video,label\na,0\nb,1\n", 2, "numbers"),
    (labels, "class,name\nc000,cat\nc001,dog\n", 2, "ids, such as c000"),
    (labels, "Pets:\ncat\nFarm:\ncow\n", 3, "a heading or a class"),
    (labels, "id\n0\n1\n", 2, "numbers"),
    (labels, 'label\n"two\nlines"\ncat\n', 2, "quote"),
    (labels, '// ours\n["cat", "dog"]\n', 2, "JSON"),
    (queries, "video;start;end;sentence\na;1,234;9;x\n", 2, "start cannot hold '1,234'"),
    (labels, "cat, dog, bird\n", 1, "only label"),
]


@pytest.mark.parametrize(("read", "text", "line", "cause"), BAD, ids=range(len(BAD)))
def test_a_bad_line_is_an_error_with_its_number(write, read, text, line, cause):
    with pytest.raises(TextFileError, match=f"data.txt, (line )?{line}: ") as raised:
        read(write(text))
    assert cause in str(raised.value)


@pytest.mark.parametrize("read", [queries, read_captions, labels])
def test_a_file_with_nothing_to_read_is_an_error(write, tmp_path, read):
    for text in (" \n", "[]", "video,start,end,caption,label\n"):
        with pytest.raises(TextFileError, match=r"is empty|holds no"):
            read(write(text))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(TextFileError, match="Cannot read"):
            read(path)


def test_a_reversed_window_loads_with_a_warning(write, caplog):
    assert queries(write(CHARADES + "EF3 9 4##x\n"))[2] == ("EF3", "x", ((9, 4),))
    assert "line 3: A window does not end" in caplog.text


def test_a_first_label_that_may_be_a_header_is_kept_with_a_warning(write, caplog):
    assert labels(write("Action\ncomedy\n")) == ["Action", "comedy"]
    assert "line 1: 'Action' is taken as a class" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "level", "message"),
    [
        ("a.txt", "Sport\narchery\nsurfing\n", "WARNING", "'Sport' is taken as a class"),
        ("a.csv", "sport\narchery\nsurfing\n", "WARNING", "'sport' is taken as a class"),
        ("a.txt", "sport\narchery\nsurfing\n", "INFO", "'sport' is taken as a class"),
        ("a.txt", "c106 drinking\nc147 cooking\n", "WARNING", "line 1: The number is taken as part of"),
        ("a.txt", "F1 racing\nF2 racing\nF3 racing\n", "WARNING", "line 1: The number is taken as part of"),
        ("a.txt", "1 cat\n2 dog\ncow\n4 hen\n", "WARNING", "line 1: The number is taken as part of"),
    ],
)
def test_what_may_be_a_header_or_an_id_is_kept_and_named(write, caplog, name, text, level, message):
    caplog.set_level("INFO")
    assert labels(write(text, name)) == text.splitlines()
    assert [record.levelname for record in caplog.records if message in record.message] == [level]


def test_a_true_label_may_be_a_classs_id_its_name_or_both(write):
    classes = classes_of(read_labels(write("c000 Holding clothes\nc001 Sitting\n")))
    videos = [Found(f"/{name}/a.mp4", PurePosixPath("a.mp4")) for name in ("c001", "sitting", "c001_Sitting")]
    assert truth_from_folders(classes, videos) == dict.fromkeys(videos, "Sitting")
    rows = read_labels(write("video,label\na.mp4,c000\n"))
    assert truth_from_rows(rows, classes, videos[:1]) == {videos[0]: "Holding clothes"}


WORDS = st.text('ab é,;|\t"\n#{', min_size=1).filter(str.strip)


@given(st.lists(WORDS, min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_captions_survive_the_csv_module(tmp_path_factory, texts, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("video", "caption"), *(("v", text) for text in texts)])
    path = tmp_path_factory.getbasetemp() / "round.csv"
    path.write_bytes(out.getvalue().encode())
    assert read_captions(path) == {"v": [" ".join(text.split()) for text in texts]}


@given(st.sampled_from(FILES), st.integers(0, 300), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_loads_or_gives_a_clear_error(tmp_path_factory, file, at, cut, noise):
    read, text, expected = file
    data, path = text.encode(), tmp_path_factory.getbasetemp() / "damaged"
    at %= len(data)
    path.write_bytes(data[:at] + noise + data[at + cut :])
    try:
        result = read(path)
    except TextFileError as error:
        result = str(error)
    assert result.startswith(str(path)) if isinstance(result, str) else type(result) is type(expected)


@pytest.fixture
def pair(write):
    def predictions(annotations, *records):
        records = [{"pred_relevant_windows": [[n, 9]]} | record for n, record in enumerate(records)]
        ranked = read_predictions(
            write(json_lines(*records), "p"), read_annotations(write(annotations)).queries
        )
        return [windows and windows[0][0] for windows in ranked]

    return predictions


def test_predictions_pair_by_id_by_text_or_by_position(pair, caplog):
    assert pair(json.dumps(MAD), {"qid": 8}, {"qid": "7"}) == [1, 0]
    assert pair(CHARADES, {"qid": 1}) == [None, 0]
    assert not caplog.text
    door = {"vid": "v_CD2.mp4", "query": " a door shuts."}
    assert pair(CHARADES * 2, door | {"qid": 3}, door | {"qid": 99}) == [None, 1, None, 0]
    assert pair(GOOD, {"qid": 5}, {"qid": 7}) == [1]
    assert "line 1: This prediction is for no query" in caplog.text


def test_windows_keep_their_order_whatever_their_scores(pair, caplog):
    assert pair(GOOD, {"qid": 7, "pred_relevant_windows": [[4, 5, 0.1], [6, 7, 0.9]]}) == [4]
    assert "ranked as listed" in caplog.text


@pytest.mark.parametrize(
    ("annotations", "record", "cause"),
    [
        (GOOD, {"qid": 7}, "same query as line 1"),
        (json.dumps(MAD), {"qid": 8, "vid": "AB1"}, "CD2 in the annotations"),
        (CHARADES * 4, {"qid": 8}, "counted from 0"),
        (GOOD, {}, "which query"),
    ],
    ids=range(4),
)
def test_a_prediction_that_cannot_be_paired_is_an_error(pair, annotations, record, cause):
    with pytest.raises(TextFileError, match=f"line 2: .*{cause}"):
        pair(annotations, {"qid": 7}, record)
