import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

import witness

SHARED = Path(__file__).parents[3] / "shared" / "lab-data"
PUBLISHED = {
    "james-2001": "james2001_counts.csv",
    "kwiat-two-detectors": "bell_psi_data.txt",
    "kwiat-16-settings": "pythoneval_video.txt",
    "twin-photons": "counts.csv",
    "rigetti": "bell-state-tomography.csv",
}

WITH_ERRORS = [
    "observable,value,error\nXX,0.91,0.02\nZY,-0.85,0.03\n",
    "\ufeffRun, 3 May;;\r\n\r\nObservable ; Value ; Error\r\n xx ; 0,91 ; 0,02\r\n;;\r\nzy;-0,85;0,03\r\n",
    "sep=;\nstd err;Pauli;Expectation value\n2e-2;X X;0,91\n0,03;<ZY>;\N{MINUS SIGN}0,85\n",
    'observable,value,error\nXX,"0,91","0,02"\nZY,"-0,85","0,03"\nobservable,value,error\nXX,"0,91","0,02"',
    "# observable value sigma\nXX   0.91  0.02\n# YY 0.5 0.1\nZY  -0.85  0.03\n",
    "observable\tvalue\terror\tnotes\rXX\t91%\t2%\tgood\rZY\t-85%\t3%\r",
    ",observable,value,error\n0,XX,0.91,0.02\n1,ZY,-0.85,0.03\n2,YY,,\n3,II,1,0\n",
    "XX = 0.91 ± 0.02\nZY = -0.85(3)\n",
    "XX,XX_error,error ZY,ZY\n0.91,0.02,0.03,-0.85\n",
    '{"XX": {"value": 0.91, "error": 0.02}, "zy": "-0.85 +/- 0.03"}',
    '{"title": "run", "values": {"XX": 0.91, "ZY": -0.85}, "errors": {"XX": 0.02, "ZY": 0.03}}',
    '[{"observable": "XX", "value": 0.91, "err": 0.02}, {"observable": "ZY", "value": -0.85, "err": 0.03}]',
    "setting,expectation,std_err\nZ0_3 * Z0_7→(1+0j)*X3X7,0.91,0.02\nZ0_3 * Z0_7→(1+0j)*Y7Z3,-0.85,0.03\n",
]
WITH_SHOTS = [
    'observable,value,shots\nXX,0.9,"1,000"\nZZ,0.8,1e3\n',
    "observable;value;shots\nXX;0,9;1.000\nZZ;0,8;1 000\n",
    "# shots: 1000\nXX,0.9\nZZ,0.8\n",
    "XX,ZZ,shots\n0.9,0.8,1000\n",
    '{"XX": 0.9, "ZZ": 0.8, "shots": 1000}',
]
# The first qubit is 0 and the second is mostly +Y, measured as ZY. Bell states would hide order and sign.
ZERO_PLUS_I = [
    "setting,outcome,counts\nZY,00,90\nZY,01,10\nZY,10,0\nZY,11,0\n",
    "setting,outcome,counts\nZY,0,90\n,1,10\n",
    "basis,++,+-,-+,--\nzy,90,10,0,0\n",
    "setting,n00,n01,n10,n11\nZY,90,10,0,0\n",
    "setting,counts\nHR,90\nHL,10\nVR,0\nVL,0\n",
    "Alice;Bob;Coincidences;Time (s)\nH;R;90;5\nH;L;10;5\nV;R;0;5\nV;L;0;5\n",
    "```csv\nsetting,counts\n,(pairs)\nHR,90\nHL,10\nVR,0\nVL,0\nTotal,100\n```",
    "setting,counts,time\nHR,180,2\nHL,10,1\nVR,0,1\nVL,0,1\n",
    ",R,L\nH,90,10\nV,0,0\n",
    '{"HR": 90, "HL": 10, "VR": 0, "VL": 0}',
    '{"bit_order": "qiskit", "counts": {"ZY": {"00": 90, "1 0": 10}}}',
    '{"bit_order": "right", "ZY": {"0x0": 90, "0x2": 10}}',
    "tomo_input = np.array([[1,0,0,0,0,90,10,0,0,1,0,0.7071,0.7071j]])\nintensity=[1]\n",
    "tomo_input=[[1,0,0,0,0,90,5,0,0,1,0,1,1j]]\nconf['Efficiency'] = [1, 0.5, 1, 1]\n",
    "run 4\n1,0,0,90,1,0,1,0+1i\n1,0,0,10,1,0,1,0-1i\n1,0,0,0,0,1,1,0+1i\n1,0,0,0,0,1,1,0-1i\n",
]
SWEEP = "angle,XX,ZZ,error\n0,0.9,0.8,0.01\n45,0.1,,0.02\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "data.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return witness.read_measurements(path, **options)

    return read


@pytest.mark.skipif(not SHARED.exists(), reason="the published data sets are not here")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_data(name):
    (data,) = witness.read_measurements(SHARED / name / PUBLISHED[name], flip_r=name == "james-2001")
    verdict = witness.certify(data)
    assert verdict.status == "entangled"
    assert verdict.values == pytest.approx(
        json.loads((SHARED / "expected.json").read_text())[name]["pauli"], abs=0.002
    )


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
    assert read(ZERO_PLUS_I[4], flip_r=True)[0].values["IY"] == pytest.approx(-0.8)
    assert read("XX,0.9", shots=50)[0].shots.tolist() == [50]
    with pytest.raises(ValueError, match="carry their own statistics"):
        read(ZERO_PLUS_I[0], shots=50)


def test_count_dictionaries_without_a_bit_order_give_only_what_does_not_depend_on_it():
    data = witness.from_counts({"ZY": {"00": 90, "10": 10}})
    assert data.values == pytest.approx({"ZY": 0.8})
    assert any("bit order" in note for note in data.notes)


def test_single_qubit_values_pool_their_settings():
    data = witness.from_counts({"ZX": {"++": 30, "-+": 10}, "ZZ": {"++": 60}})
    assert data.values["ZI"] == pytest.approx(0.8)
    assert sorted(data.shots) == [40, 40, 60, 60, 100]


def test_rates_and_exposure(read):
    text = "setting,rate\nHH,45.5\nHV,4.5\nVH,0\nVV,0\n"
    (assumed,), (stated,) = read(text), read(text, exposure=20)
    assert (assumed.shots[0], stated.shots[0]) == (50, 1000)
    assert "1 s per setting is assumed" in assumed.notes[0] and "20 s" in stated.notes[0]


def test_sweeps(read):
    first, second = read(SWEEP)
    assert (first.name, first.values) == ("angle=0", {"XX": 0.9, "ZZ": 0.8})
    assert (second.name, second.values, second.errors.tolist()) == ("angle=45", {"XX": 0.1}, [0.02])
    stacked = read("state,observable,value\na,XX,0.9\n,ZZ,0.8\nb,XX,0.1\n")
    assert {data.name: len(data.values) for data in stacked} == {"a": 2, "b": 1}
    assert len(read("XX,ZZ\n1,1\n1,1\n")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("observable,value\nXX,0.9\n\nXQ,0.1", "line 4: unknown label 'XQ'"),
        ("XQ,0.9\nZZ,0.1", "line 1: unknown label 'XQ'"),
        ("XX,XQ\n0.1,0.2", "line 1: unknown label 'XQ'"),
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
        ("observable,value,wobble\nXX,0.9,0.1", "unknown column 'wobble'"),
        ("XX,ZZ,XX_wobble\n0.9,0.9,0.1", "unknown label 'XX_wobble'"),
        ("XX,ZZ,mean error\n0.9,0.9,0.1", "unknown column 'mean error'"),
        ('{"XX": 0.9, "shots_each": 10}', "unknown key 'shots_each'"),
        ("XX,ZZ\n0.9,0.9\n#N/A,0.9", "line 3: expected a finite number"),
        ("XX,ZZ,shots\n0.9,0.9,10\n0.9,0.9,", "line 3: this state has no shots"),
        ("XX,0.9,0.01", "need a header"),
        ('{"XX": 0.9,\n"ZZ": }', "line 2: this is not valid JSON"),
        ("", "no measurements"),
        ("XX,0.9".encode("utf-16"), "not UTF-8"),
        ("tomo_input = [[1,0,0,5,1,0,0,0]]", "line 1, row 1: a ket is zero"),
    ],
)
def test_faults_are_named_with_their_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_kwiat_file_is_never_executed(read, tmp_path):
    trace = tmp_path / "ran"
    code = f"open({str(trace)!r}, 'w')"
    assert read(f"{code}\ntomo_input = [[1,0,0,0,0,9,1,0,0,1,0,1,0]]")[0].values
    with pytest.raises(ValueError, match="never executed"):
        read(f"tomo_input = [[{code}]]")
    assert not trace.exists()


def test_limits(read):
    for text, message in [
        (b"x" * 20_000_001, "limit of 20 MB"),
        ("XX" + ",1" * 1001, "1,000 columns"),
        ("1,0,0,5,1,0,1,0\n" * 1001, "limit of 1,000"),
        ("[" * 100_000, "nested too deeply"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text)


def mutate(rng, text):
    pieces = [
        *",;\t\n\"'-.0159 []{}():=#±\0eijXZHRI",
        "1e308",
        "1e-300",
        "nan",
        "null",
        "true",
        "999999999",
        "shots",
    ]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *pieces]) + text[at + rng.choice([0, 0, 1, 1, 2, 9]) :]
    return text


def test_damaged_files_give_a_result_or_a_clear_error(read):
    rng = random.Random(0)
    results = []
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 1000))):
        try:
            results += read(mutate(rng, rng.choice([*WITH_ERRORS, *WITH_SHOTS, *ZERO_PLUS_I, SWEEP])))
        except ValueError as error:
            assert str(error).endswith(".")  # Python's own messages do not.
    assert len(results) > 100
    assert all(np.isfinite(data.estimates).all() for data in results)
    for data in results[:60]:
        json.dumps(witness.certify(data).as_dict(), allow_nan=False)
