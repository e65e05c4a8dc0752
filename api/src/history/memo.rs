//! A search of a memo's words.

use itertools::Itertools;

use super::call::Problem;

const MOST_WORDS: usize = 100;

pub(super) struct Words {
    wanted: Vec<String>,
    /// By the length of the word, unless it is given.
    fuzziness: Option<usize>,
    needs_all: bool,
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphanumeric())
        .filter(|it| !it.is_empty())
        .map(str::to_lowercase)
}

impl Words {
    pub(super) fn new(
        text: &str,
        fuzziness: Option<&str>,
        operator: Option<&str>,
    ) -> Result<Self, Problem> {
        let fuzziness = match &fuzziness.unwrap_or("0").to_lowercase()[..] {
            "auto" => None,
            digit @ ("0" | "1" | "2") => digit.parse().ok(),
            _ => return Err(Problem::invalid("match_fuzziness", "expected 0, 1, 2 or AUTO")),
        };
        let needs_all = match &operator.unwrap_or("and").to_lowercase()[..] {
            operator @ ("and" | "or") => operator == "and",
            _ => return Err(Problem::invalid("match_operator", "expected `and` or `or`")),
        };
        let wanted = words(text).take(MOST_WORDS + 1).collect_vec();
        match wanted.len() {
            1..=MOST_WORDS => Ok(Self { wanted, fuzziness, needs_all }),
            _ => Err(Problem::invalid(
                "transfer.memo",
                format!("it must have 1 to {MOST_WORDS} words"),
            )),
        }
    }

    pub(super) fn are_in(&self, memo: &str) -> bool {
        let is_there = |wanted: &String| {
            let most = self.fuzziness.unwrap_or((wanted.chars().count() / 3).min(2));
            let is_near = |word: &str| {
                most > 0
                    && word.len().abs_diff(wanted.len()) <= 4 * most
                    && strsim::osa_distance(word, wanted) <= most
            };
            words(memo).any(|word| word == *wanted || is_near(&word))
        };
        if self.needs_all {
            self.wanted.iter().all(is_there)
        } else {
            self.wanted.iter().any(is_there)
        }
    }
}
