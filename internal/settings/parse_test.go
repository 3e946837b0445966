package settings

import (
	"fmt"
	"strings"
	"testing"
)

func TestFilesThatWouldTakeMinutesAreRefused(t *testing.T) {
	var keys, aliases strings.Builder
	for i := range 90_000 {
		fmt.Fprintf(&keys, " k%d: 1\n", i)
	}
	aliases.WriteString("a0: &a0 [x]\n")
	for i := range 12 {
		fmt.Fprintf(&aliases, "a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	for want, text := range map[string]string{
		"line 2: a section has more than": "section:\n" + keys.String(),
		"excessive aliasing":              aliases.String(),
		"max depth":                       "a: " + strings.Repeat("[", 20_000),
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
