"""A real data set through scikit-learn: the score, and which columns matter."""

from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxkan
from jaxkan.sklearn import KANRegressor

x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=1)
regressor = KANRegressor().fit(x_train, y_train)
score = regressor.score(x_test, y_test)

print(f"R2 on held-out rows: {score:.2f}")
for share, name in sorted(zip(jaxkan.attribute(regressor.model_, x).inputs, x.columns, strict=True))[::-1]:
    print(f"{name:>4} {share:.2f}")
assert score > 0.35
