// Command regex says which values each pattern matches in full, or null if it does not compile.
package main

import (
	"encoding/json"
	"log"
	"os"
	"regexp"
)

type question struct {
	Pattern string
	Values  []string
}

func answer(q question) []bool {
	pattern, err := regexp.Compile(q.Pattern)
	if err != nil {
		return nil
	}
	pattern.Longest()
	matches := make([]bool, len(q.Values))
	for i, value := range q.Values {
		span := pattern.FindStringIndex(value)
		matches[i] = span != nil && span[0] == 0 && span[1] == len(value)
	}
	return matches
}

func main() {
	var questions []question
	if err := json.NewDecoder(os.Stdin).Decode(&questions); err != nil {
		log.Fatal(err)
	}
	answers := make([][]bool, len(questions))
	for i, q := range questions {
		answers[i] = answer(q)
	}
	if err := json.NewEncoder(os.Stdout).Encode(answers); err != nil {
		log.Fatal(err)
	}
}
