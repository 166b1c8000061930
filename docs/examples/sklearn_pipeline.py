"""RBM features for a classifier, with the width chosen by cross-validation."""

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from fastrbm import BernoulliRBM  # in place of sklearn.neural_network

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
pipeline = make_pipeline(
    MinMaxScaler(clip=True), BernoulliRBM(n_iter=30, random_state=0), LogisticRegression(C=100, max_iter=1000)
)
search = GridSearchCV(pipeline, {"bernoullirbm__n_components": [16, 64]}, cv=2).fit(X_train, y_train)

accuracy = search.score(X_test, y_test)
print(search.best_params_, f"accuracy {accuracy:.3f}")
assert accuracy > 0.9
