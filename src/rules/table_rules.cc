#include "rules/rule_text.h"

namespace whynan::rules {
namespace {

constexpr RuleText kMissingCell{"input/missing-cell", "a numeric column of a table has gaps", R"(
An empty cell, NA, null or a spreadsheet's #DIV/0! loads as NaN, or turns its
column into text that a later conversion makes NaN. One such cell spoils the
loss of its batch, and then every weight. In a column of text, NA is a word and
is not reported. In a column of identifiers, a gap is only a warning.

To confirm it, load the table and print df.isna().sum().

Drop those rows or fill the cells: --fix OUT does the first, and with --impute
the second. If your code fills them itself, pass --ignore input/missing-cell.
If most of a column is missing, drop the column: --fix keeps those rows.
)"};

constexpr RuleText kInfiniteCell{"input/infinite-cell", "a column of a table holds an infinity", R"(
A ratio with a zero below it, or the logarithm of zero, was saved as inf.
dropna and fillna leave it in. It makes the column's mean infinite, so scaling
turns every row into NaN.

To confirm it, print np.isinf(df.select_dtypes("number")).sum().

Guard the computation that made the column, or treat those cells as missing.
)"};

constexpr RuleText kTextAmongNumbers{"input/text-among-numbers",
                                     "a few cells of a numeric column are text", R"(
One cell such as "<0.5", "12 kg" or a number with the other decimal mark makes
the loader read the whole column as text. Converting it then fails, or with
errors="coerce" gives NaN.

To confirm it, print df.dtypes: the column is not a float or an integer.

Correct those cells, or treat them as missing. --fix leaves them, as the text may
be a reading or a category.
)"};

constexpr RuleText kSentinelCell{"input/sentinel-cell",
                                 "a column of a table holds a code for \"missing\"", R"(
-9999, -999, 9.97e36 and the largest float often stand for "no reading". They
pass every check for NaN, yet they swamp the column's mean and spread, and give
gradients large enough to throw the weights off. Such a number is reported only
when it lies far outside the rest of its column. A positive one that fills most
of its column, or caps a long tail, may be meant, and is a warning.

To confirm it, print the column's smallest and largest values beside its median.

Have the loader read the code as missing, then drop or fill those cells.
)"};

constexpr RuleText kAbsurdCell{"input/absurd-cell",
                               "a few values are far larger than the rest of their column", R"(
A wrong unit, a lost decimal mark or a value from another column leaves a few
cells hundreds of times larger than any other, with nothing in between. Above
1.8e19 the square overflows in float32, and above 3.4e38 the value itself does.
A column that is large throughout, as timestamps are, is not reported while it
fits in float32.

To confirm it, sort the column by magnitude and look at its end.

Correct those cells or treat them as missing. If they are true, train on the
logarithm of the column.
)"};

constexpr RuleText kConstantColumn{"input/constant-column", "a column has one value, or none", R"(
Its standard deviation and its range are 0, so (x - mean) / std is 0 / 0 in every
row. scikit-learn's scalers guard against this, and a formula written by hand
does not. A column that is empty throughout loads as NaN. Neither does harm
unless it reaches the model, so this is a warning.

To confirm it, print df.nunique().

Leave the column out: there is nothing to learn from it.
)"};

constexpr RuleText kAmbiguousNumber{"input/ambiguous-number",
                                    "a mark may stand for decimals or for thousands", R"(
1,234 is a little over one in Germany and over a thousand in Britain, and 1.234
is the reverse. Other cells, such as 0,5 or 1,234.5, usually settle it. Here none
in the first rows does, so the loader may be wrong by a factor of 1000, or read
the column as text.

To confirm it, compare a loaded value with its source.

Save the table without thousands separators, or give the loader both marks.
)"};

constexpr RuleText kMisfitRow{"file/misfit-row", "a row does not fit the columns of its table", R"(
A row with too few cells is filled up with NaN; the file was often cut off while
it was written. One with too many has a delimiter in a cell without quotes, and
stops the loader or shifts the columns. A header that repeats, where files were
joined, turns every column into text. A row that lacks only text at its end is a
warning.

To confirm it, look at the line that the report names.

Correct the row, or drop it with --fix OUT.
)"};

constexpr RuleText kNotAClass{"label/not-a-class",
                              "a table's label is not one of the config's classes", R"(
With N classes the labels are whole numbers from 0 to N - 1. For any other,
PyTorch stops, and TensorFlow on a GPU gives a NaN loss. Labels that count from
1 are the usual reason. The config's ignore index and -100 are allowed.

To confirm it, print the distinct values of the label column.

Number the classes from 0, or correct the number of classes in the config.
)"};

}  // namespace

std::vector<RuleText> table_rule_texts() {
  return {kMissingCell,    kInfiniteCell,    kTextAmongNumbers, kSentinelCell, kAbsurdCell,
          kConstantColumn, kAmbiguousNumber, kMisfitRow,        kNotAClass};
}

}  // namespace whynan::rules
