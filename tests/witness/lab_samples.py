"""Small lab files, in the many ways that one measurement can be saved."""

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
    '{"observable": "XX", "value": 0.91, "err": 0.02}\r\n{"observable": "ZY", "value": -0.85, "err": 0.03}\n',
    "setting,expectation,std_err\nZ0_3 * Z0_7→(1+0j)*X3X7,0.91,0.02\nZ0_3 * Z0_7→(1+0j)*Y7Z3,-0.85,0.03\n",
]
WITH_SHOTS = [
    'observable,value,shots\nXX,0.9,"1,000"\nZZ,0.8,1e3\n',
    "observable;value;shots\nXX;0,9;1.000\nZZ;0,8;1 000\n",
    "# shots: 1000\nXX,0.9\nZZ,0.8\n",
    "XX,ZZ,shots\n0.9,0.8,1000\n",
    '{"XX": 0.9, "ZZ": 0.8, "shots": 1000}',
    "# 1000 shots per setting\nobservable,value\nXX,0.9\nZZ,0.8\n",
    "name\tXX\tYY\tZZ\tN\nrun 1\t0.9\t\t0.8\t1000\n",
    "basis,visibility (%),shots\nDA,90,1000\nHV,80,1000\n",
    "alpha,beta,E,shots\n45,45,0.9,1000\n0,90,-0.8,1000\n",
    "setting,expectation,total_counts\n(-1+0j)*X0X1,-0.9,1000\n(1+0j)*Z0Z1,0.8,1000\n",
]
# The first qubit is 0 and the second is mostly +Y, measured as ZY. Bell states would hide order and sign.
ZERO_PLUS_I = [
    "setting,outcome,counts\nZY,00,90\nZY,01,10\nZY,10,0\nZY,11,0\n",
    "setting,outcome,counts,shots\nZY,0,90,100\n,1,10,100\n",
    "basis,p00,p01,p10,p11,N\nZY,0.9,0.1,0,0,100\n",
    "setting,counts,efficiency\nHR,90,1\nHL,5,0.5\nVR,0,1\nVL,0,0.5\n",
    "# efficiency: 1, 0.6, 1, 50%\nsetting,counts\nHR,90\nHL,5\nVR,0\nVL,0\n",
    "setting,counts,accidentals\nHR,97,7\nHL,17,7\nVR,7,7\nVL,7,7\n",
    "setting,counts (Hz),time\n,,(ms)\nHR,900,100\nHL,100,100\nVR,0,100\nVL,0,100\n",
    '{"setting": ["HR", "HL", "VR", "VL"], "counts": [90, 10, 0, 0]}',
    '[{"counts": {"00": 90, "10": 10}, "metadata": {"clbits": [0, 1], "m_idx": [0, 2]}}]',
    '{"bit_order": "right", "ZY": {"0": 90, "2": 10}}',
    '{"measurement_states": {"H": [1, 0], "V": [0, 1], "R": [1, "1j"], "L": [1, "-1j"]}, "data": ['
    '{"basis": ["H", "R"], "counts": [0, 0, 90]}, {"basis": ["H", "L"], "counts": [0, 0, 10]},'
    '{"basis": ["V", "R"], "counts": [0, 0, 0]}, {"basis": ["V", "L"], "counts": [0, 0, 0]}]}',
    "tomo_input=[[1,0,0,0,0,90,5,0,0,1,0,0.707,i0.707]];\nconf.Efficiency=[1, 0.5, 1, 1];\n",
    "tomo_input=[[1,0,0,0,0,90,10,0,0,1,0,1,1j]]\nconf['Efficiency'] = 0\n",
    "tomo_input=[[2,1e4,1e4,1e4,2e4,91,12,1,2,1,0,1,1j]]\nconf['Window'] = [20, 20, 20, 20]\n",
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
LOOSE = [
    "setting,counts,singles 1,singles 2,notes\nHH,90,700,800,lamp 2\nHV,10,700,800,\n",
    "observable,value,error,time\nXX,0.5,0.1,30\nZZ,0.5,0.1,30\n",
    "setting,rate,time,accidentals,accidentals error,intensity\nHH,90,2,3,1,1.1\nHV,10,2,3,1,0.9\n",
    '{"temperature": 4, "XX": 0.5, "errors": {"XX": 0.1, "YY": 0.2}, "readout": [0.01, 0.02, 0.03, 0.04]}',
    '{"shots": 9, "a": {"XX": 0.5, "shots": 20}, "b": {"XX": 0.1, "shots": 30}}',
]
SWEEP = "angle,XX,ZZ,error\n0,0.9,0.8,0.01\n45,0.1,,0.02\n"
