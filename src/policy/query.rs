//! A route's conditions on the query.

use crate::matcher::StringMatcher;

/// As in Envoy, nothing is decoded, and only a parameter's first value counts.
#[derive(Debug, PartialEq)]
pub(crate) struct QueryMatcher {
    pub(crate) name: String,
    pub(crate) test: QueryTest,
}

#[derive(Debug, PartialEq)]
pub(crate) enum QueryTest {
    Present(bool),
    Value(StringMatcher),
}

impl QueryMatcher {
    pub(super) fn matches(&self, query: &str) -> bool {
        let mut parameters = query
            .split('&')
            .map(|parameter| parameter.split_once('=').unwrap_or((parameter, "")));
        let found = parameters.find(|(name, _)| *name == self.name);
        match &self.test {
            QueryTest::Present(wanted) => found.is_some() == *wanted,
            QueryTest::Value(matcher) => {
                found.is_some_and(|(_, value)| matcher.matches(value.as_bytes()))
            }
        }
    }
}
