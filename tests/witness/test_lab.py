import json

import numpy as np
import pytest

import witness
from tests.witness.lab_samples import SWEEP, WITH_ERRORS, WITH_SHOTS, ZERO_PLUS_I


@pytest.mark.parametrize("text", WITH_ERRORS)
def test_values_with_errors(read, text):
    (data,) = read(text)
    assert data.values == pytest.approx({"XX": 0.91, "ZY": -0.85})
    assert data.errors == pytest.approx([0.02, 0.03])


@pytest.mark.parametrize("text", WITH_SHOTS)
def test_values_with_shots(read, text):
    (data,) = read(text)
    assert data.values == pytest.approx({"XX": 0.9, "ZZ": 0.8})
    assert data.shots.tolist() == [1000, 1000]


@pytest.mark.parametrize("text", ZERO_PLUS_I)
def test_counts_keep_the_qubit_order_and_the_sign_of_y(read, text):
    assert read(text)[0].values == pytest.approx({"ZI": 1, "IY": 0.8, "ZY": 0.8})


def test_options(read):
    assert read(ZERO_PLUS_I[0], bit_order="right")[0].values == pytest.approx({"ZI": 0.8, "IY": 1, "ZY": 0.8})
    assert read('{"HR": 90, "HL": 10, "VR": 0, "VL": 0}', flip_r=True)[0].values["IY"] == pytest.approx(-0.8)
    assert read("XX,0.9", shots=50)[0].shots.tolist() == [50]
    with pytest.raises(ValueError, match="add up to 100, but its shots are 50"):
        read(ZERO_PLUS_I[0], shots=50)


def test_count_dictionaries_without_a_bit_order_give_only_what_does_not_depend_on_it():
    data = witness.from_counts({"ZY": {"00": 90, "10": 10}})
    assert data.values == pytest.approx({"ZY": 0.8})
    assert any("--bit-order" in note for note in data.notes)


def test_single_qubit_values_pool_their_settings():
    data = witness.from_counts({"ZX": {"00": 30, "10": 10}, "ZZ": {"00": 60}}, bit_order="left")
    assert data.values["ZI"] == pytest.approx(0.8)
    assert sorted(data.shots) == [40, 40, 60, 60, 100]


def test_rates_and_exposure(read):
    text = "setting,rate\nHH,45.5\nHV,4.5\nVH,0\nVV,0\n"
    (assumed,), (stated,) = read(text), read(text, exposure=20)
    assert assumed.bare.all() and stated.shots[0] == 1000
    assert "counted for 20 s" in " ".join(stated.notes)
    with pytest.raises(ValueError, match="--exposure turns rates into counts"):
        read(ZERO_PLUS_I[0], exposure=20)


@pytest.mark.parametrize(
    ("column", "option", "total"), [("rate", "exposure", 2000), ("probability", "shots", 1)]
)
def test_the_exposure_that_a_verdict_asks_for_is_enough(read, column, option, total):
    shares = dict(zip(("++", "+-", "-+", "--"), (0.45, 0.05, 0.05, 0.45), strict=True))
    text = f"setting,outcome,{column}\n" + "".join(
        f"{setting},{outcome},{total * share}\n"
        for setting in ("XX", "ZZ")
        for outcome, share in shares.items()
    )
    verdict = witness.certify(read(text)[0])
    assert verdict.status == "undecided" and f"--{option}" in verdict.advice
    for factor, status in ((1, "entangled"), (0.7, "undecided")):
        assert witness.certify(read(text, **{option: factor * verdict.needed_exposure})[0]).status == status
    assert witness.certify(read(text)[0], exact=True).status == "entangled"


def test_a_missing_outcome_is_zero_only_in_dictionaries_of_bit_strings(read):
    table = "setting,outcome,counts\nXX,00,251\nXX,11,243\nZZ,00,248\nZZ,11,260\n"
    signs = '{"XX": {"++": 251, "--": 243}, "ZZ": {"++": 248, "--": 260}}'
    for text in (table, signs, "basis,00,11\nXX,251,243\nZZ,248,260\n"):
        assert witness.certify(read(text)[0]).status == "undecided"
    assert witness.certify(read(signs.replace("+", "0").replace("-", "1"))[0]).status == "entangled"


def test_columns(read):
    expected = pytest.approx({"ZI": 1, "IY": 0.8, "ZY": 0.8})
    body = "1,HR,180,2\n2,HL,10,1\n3,VR,0,1\n4,VL,0,1\n"
    assert (
        read("clock,tag,pairs,gate\n" + body, columns="setting=tag,counts=pairs,time=gate")[0].values
        == expected
    )
    assert read(body, columns={"setting": "2", "counts": "3", "time": "4"})[0].values == expected
    assert read("id,setting,counts,gate\n" + body, columns="time=gate")[0].values == expected
    nested = '{"v": 3, "log": {"XX": {"m": 0.9, "u": 0.1, "k": 4}}}'
    (data,) = read(nested, columns="value=m,error=u")
    assert (data.values, data.errors.tolist()) == ({"XX": 0.9}, [0.1])
    assert "Not used: 'v', 'k' (by --columns)." in data.notes
    rows = '[{"meta": {"axis": "ZY"}, "hist": {"00": 90, "01": 10}}]'
    assert read(rows, columns="setting=axis,counts=hist", bit_order="left")[0].values == expected
    with pytest.raises(ValueError, match="--columns names 'gait'"):
        read("id,setting,counts,gate\n" + body, columns="time=gait")


@pytest.mark.parametrize("name", ["time", "error", "accidentals", "efficiency", "background"])
def test_columns_never_drops_what_is_named_like_a_correction(read, name):
    text = f"tag,pairs,{name}\nHH,90,2\nHV,10,1\n"
    with pytest.raises(ValueError, match=f"'{name}'.*--columns ROLE={name}"):
        read(text, columns="setting=tag,counts=pairs")
    (data,) = read(text, columns=f"setting=tag,counts=pairs,ignore={name}")
    assert f"Not used: '{name}' (by --columns)." in data.notes


def test_columns_reaches_the_lines_above_the_header_and_reports_a_slip(read):
    body = "setting,rate\nHH,45\nHV,5\nVH,0\nVV,0\n"
    assert read("gate: 2 s\n" + body, columns="time=gate")[0].shots[0] == 100
    assert read("window (ns): 3\n" + body, columns="ignore=window")[0].values["ZZ"] == pytest.approx(0.8)
    with pytest.raises(ValueError, match="--columns names 'pair', but the file has 'tag', 'pairs'"):
        read("tag,pairs\nall,5\n", columns="setting=tag,counts=pair")


def test_a_stated_error_never_undercuts_the_noise_of_counted_events(read):
    # XX + ZZ is 1.2, from 40 shots of each.
    text = "basis,++,+-,-+,--\nXX,16,4,4,16\nZZ,16,4,4,16\n"
    assert witness.certify(read(text, error=0.01)[0]).status == "undecided"
    means = text.replace("16", "16.05")  # Means of many runs have only their own errors.
    assert witness.certify(read(means, error=0.01)[0]).status == "entangled"


def test_counts_in_scientific_notation_are_rounded(read):
    text = "basis,++,+-,-+,--\nXX,3.8E+06,1.2E+06,1.2E+06,3.8E+06\nZZ,3.8E+06,1.3E+06,1.2E+06,3.7E+06\n"
    verdict = witness.certify(read(text)[0])
    assert verdict.status == "undecided" and "rounded to 100000" in str(verdict)
    assert witness.certify(read(text.replace("E", "00000E"))[0]).status == "entangled"


def test_qiskits_own_labels_are_told_from_ours_by_the_marginals():
    # Qubit 1 is 0 and qubit 0 is +. Qiskit writes qubit 0 on the right, in a label as in an outcome.
    certain = {"ZX": ["00"], "ZZ": ["00", "01"], "XX": ["00", "10"], "XZ": ["00", "01", "10", "11"]}
    theirs = {label: dict.fromkeys(outcomes, 4000 // len(outcomes)) for label, outcomes in certain.items()}
    ours = {label: {bits[::-1]: n for bits, n in counts.items()} for label, counts in theirs.items()}
    for counts in (theirs, ours):
        values = witness.from_counts(counts, bit_order="qiskit").values
        assert [values[name] for name in ("ZI", "IX", "XI", "IZ")] == pytest.approx([1, 1, 0, 0])
    verdict = witness.certify(witness.from_counts(theirs, bit_order="right"))
    assert verdict.status == "inconsistent" and "swapped bits" in verdict.faults[0]


def test_a_pair_in_a_register(read):
    expected = pytest.approx({"ZI": 1, "IY": 0.8, "ZY": 0.8})
    counts = {"XYIZ": {"0000": 50, "1000": 40, 0b1100: 10}}
    assert witness.from_counts(counts, bit_order="qiskit", qubits=(0, 2)).values == expected
    assert witness.from_counts(counts, bit_order="left", qubits=(3, 1)).values == expected
    values = "observable,value\nXXX,0.9\nZIY,0.8\n"
    assert read(values, qubits="0,2")[0].values == {"ZY": 0.8}
    with pytest.raises(ValueError, match=r"three qubits.*--qubits"):
        read(values)
    with pytest.raises(ValueError, match="--qubits names 3, but the last is 2"):
        read(values, qubits="0,3")


def test_matrices_workbooks_and_encodings(read, tmp_path):
    import openpyxl

    ket = np.kron([1, 0], [1, 1j]) / 2**0.5
    rho = np.outer(ket, ket.conj())
    np.save(tmp_path / "rho.npy", rho)
    np.savetxt(tmp_path / "rho.txt", rho, delimiter=",")
    for content in ((tmp_path / "rho.npy").read_bytes(), (tmp_path / "rho.txt").read_text(), str(rho)):
        values = read(content)[0].values
        assert {name: value for name, value in values.items() if value} == pytest.approx(
            {"ZI": 1, "IY": 1, "ZY": 1}
        )
    np.save(tmp_path / "stack.npy", [rho, np.eye(4) / 4])
    stack = witness.read_measurements(tmp_path / "stack.npy", shots=50)
    assert [(data.name, data.shots[0]) for data in stack] == [("matrix 1", 50), ("matrix 2", 50)]
    assert [data.values["ZY"] for data in stack] == pytest.approx([1, 0])
    book = openpyxl.Workbook()
    for page, value in ((book.active, 0.125), (book.create_sheet("later"), 0.25)):
        for row in (["observable", "value", "shots"], ["XX", value, 1000]):
            page.append(row)
    book.create_sheet("about").append(["Exported by hand"])
    book.save(tmp_path / "book.xlsx")
    states = witness.read_measurements(tmp_path / "book.xlsx")
    assert {data.name: data.values["XX"] for data in states} == {"Sheet": 0.125, "later": 0.25}
    for encoding in ("utf-16", "cp1252", "utf-8-sig"):
        assert read("XX = 0.9 ± 0.1".encode(encoding))[0].errors.tolist() == [0.1]


def test_kwiats_conf_file_is_found_beside_its_data(tmp_path):
    (tmp_path / "run_data.txt").write_text("tomo_input=[[1,0,0,0,0,90,5,0,0,1,0,1,1j]]")
    (tmp_path / "run_conf.txt").write_text("conf['Efficiency'] = [1, 0.5, 1, 1]")
    (tmp_path / "other.txt").write_text("conf.Crosstalk=[[1,0,0,0],[0,1,0,0],[0,0,1,0],[0,0,0,1]];")
    for conf, value in ((None, 0.8), (tmp_path / "other.txt", 85 / 95)):
        (data,) = witness.read_measurements(tmp_path / "run_data.txt", conf=conf)
        assert data.values["ZY"] == pytest.approx(value)


def test_sweeps(read):
    first, second = read(SWEEP)
    assert (first.name, first.values) == ("angle=0", {"XX": 0.9, "ZZ": 0.8})
    assert (second.name, second.values, second.errors.tolist()) == ("angle=45", {"XX": 0.1}, [0.02])
    stacked = read("state,observable,value\na,XX,0.9\n,ZZ,0.8\nb,XX,0.1\n")
    assert {data.name: len(data.values) for data in stacked} == {"a": 2, "b": 1}
    assert len(read("XX,ZZ\n1,1\n1,1\n")) == 2
    runs = [{"prep": name, "data": [{"observable": name, "value": 1}]} for name in ("XX", "ZZ")]
    assert [data.name for data in read(json.dumps({"runs": runs}))] == ["prep=XX", "prep=ZZ"]
    assert [data.name for data in read("p,alpha,XX\n0.5,3,0.1\n")] == ["p=0.5, alpha=3"]
    assert [data.name for data in read("name,XX\nsum,0.1\n#1 warm,0.2\n")] == ["name=sum", "name=#1 warm"]
    assert [data.name for data in read("state,observable,value\na,XX,1\nb,ZZ,1\n")] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("observable,value\nXX,0.9\n\nXQ,0.1", "line 4: unknown label 'XQ'"),
        ("XQ,0.9\nZZ,0.1", "line 1: unknown label 'XQ'"),
        ("XX,XQ\n0.1,0.2", "unknown column or key 'XQ'"),
        ("observable,value\nXX,0.9\nxx,0.8", "line 3: XX conflicts with its duplicate at line 2"),
        ('{"XX": 0.9, "XX": 0.8}', "'XX' conflicts"),
        ("setting,counts\nHH,10\nHV,-3", "line 3: the count is -3"),
        ("setting,counts\nHH,0\nHV,0", "every count is zero"),
        ("setting;counts\nHH;34.749\nHV;324", "line 2: '34.749' could be 34749"),
        ("setting,counts\nHH,34,749", "line 2: found 3 cells"),
        ("setting,counts\nXX,340", "line 2: counts of XX need a column named outcome"),
        ("setting,outcome,counts\nXX,02,5", "line 2: unknown outcome '02'"),
        ("observable,value\nXX,nan", "line 2: expected a finite number"),
        ("observable,value\nXX,0.9\nHH,30", "line 3: HH mixes"),
        ("observable,value,error\nXX,0.9,0.1\nZZ,0.9,", "line 3: ZZ has no error"),
        ("observable,value,wobble\nXX,0.9,0.1", "key 'wobble'"),
        ("XX,ZZ,XX_wobble\n0.9,0.9,0.1", "key 'XX_wobble'"),
        ("XX,ZZ,mean error\n0.9,0.9,0.1", "key 'mean error'"),
        ('{"XX": 0.9, "shots_each": 10}', "key 'shots_each'"),
        ("XX,ZZ\n0.9,0.9\n#N/A,0.9", "line 3: expected a finite number"),
        ("setting,counts,gate\nHH,5,1\nHV,5,1", "line 2: unknown column or key 'gate'.*--columns"),
        ("prep,observable,value\nplus,XX,1\nzero,ZZ,1", "key 'prep'.*tell states apart"),
        ('{"counts": {"HH": 5, "HV": 5}, "gate": {"HH": 1, "HV": 2}}', "key 'gate'"),
        ('{"HH": 5, "HV": 5, "setup": {"eta": 0.7}}', "key 'setup'"),
        ("setting,counts,time (days)\nHH,5,1", "unknown unit 'days'"),
        ("setting,rate (kHz),error\nHH,5,1", "'error' needs one"),
        ("setting,counts,time\nHH,5,1\nHV,5,2\nVH,5,3\nVV,5,4", "like a clock"),
        ("setting,counts,time\nHH,5.5,10", "not whole numbers"),
        ("all rates in kHz\nsetting,counts\nHH,5", "line 1: .* may say how to read"),
        ("observable,value,efficiency\nXX,0.5,0.7", "'efficiency' does not apply"),
        ("observable,value\nXX,1\n# state 2\nZZ,1", "line 3: 'state 2' may say"),
        ("observable,value,shots\nXX,0.9,4.000", "could be 4000"),
        ("setting,kilocounts\nHH,9\nHV,1", "key 'kilocounts'"),
        ("setting,counts,error (%)\nHH,900,5", "is in percent"),
        ("plus\nsetting,value\nXX,1\nzero\nsetting,value\nZZ,1", "line 4: unknown label 'zero'"),
        ('{"HH": 5, "HV": 5, "eta": 0.7}', "key 'eta'"),
        ('{"XX": 0.5, "gains": [1, 0.7]}', "key 'gains'"),
        ('{"XX": [0.52, 0.1], "ZZ": [0.52, 0.1]}', "a value and its error, or two states"),
        ("HH,HV,DD,DA,tDD\n9,1,9,1,2", "key 'tDD'"),
        ("XX,err,ZZ,err\n0.5,0.1,0.5,0.2", "rename one"),
        ("time,setting,counts\n10:00,HH,5", "ignore=time"),
        ("window (ns): 3\nsetting,counts\nHH,5", "singles1 and singles2.*ignore=window"),
        ("1,0,0,0\n" * 8, r"shape \(8, 4\)"),
        ("alpha,beta,counts\n0,0.3927,5", "may be radians"),
        ("XX,0.9,0.01", "saw 'XX', '0.9', '0.01'. It needs a header"),
        ('{"XX": 0.9,\n"ZZ": }', "line 2: this is not valid JSON"),
        ("", "no measurements"),
        (b"PK\x03\x04 and no more", "not an .xlsx workbook"),
        ("tomo_input = [[1,0,0,5,1,0,0,0]]", "row 1: a ket is zero"),
    ],
)
def test_faults_are_named_with_their_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_kwiat_file_is_never_executed(read, tmp_path):
    trace = tmp_path / "ran"
    code = f"open({str(trace)!r}, 'w')"
    for text in (f"{code}\ntomo_input = [[1,0,0,0,0,9,1,0,0,1,0,1,0]]", f"tomo_input = [[{code}]]"):
        with pytest.raises(ValueError, match="never executed"):
            read(text)
    assert not trace.exists()


def test_limits(read):
    for text, message in [
        (b"x" * 20_000_001, "limit of 20 MB"),
        ("XX" + ",1" * 1001, "1,000 columns"),
        ("1,0,0,5,1,0,1,0\n" * 1001, "limit of 1,000"),
        ('{"a":' * 100_000, "nested too deeply"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text)
