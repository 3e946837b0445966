package gym

import (
	"bytes"
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"time"

	"tailor/bench/scenario"
	"tailor/policy"
	"tailor/policy/papers"
)

// converse plays episodes of three steps.
func converse(t *testing.T, name, requests string) (replies []reply, err error) {
	s, err := scenario.Open(name)
	if err != nil {
		t.Fatal(err)
	}
	s.Duration = 6 * time.Second
	var out bytes.Buffer
	err = Serve(strings.NewReader(requests), &out, s, papers.Thesis)
	if first, _ := out.ReadString('\n'); err == nil && first != `{"version":1,"features":13,"actions":5}`+"\n" {
		t.Errorf("the greeting is %s", first)
	}
	for line := range bytes.Lines(out.Bytes()) {
		replies = append(replies, reply{})
		if err := json.Unmarshal(line, &replies[len(replies)-1]); err != nil {
			t.Fatal(err)
		}
	}
	return replies, err
}

const episode = `{"reset":1} {"action":2} {"action":2} {"action":4} `

func TestEpisodes(t *testing.T) {
	replies, err := converse(t, "img-dnn", episode+`{"reset":2} {"action":0} `+episode)
	if err != nil || len(replies) != 10 {
		t.Fatalf("%d replies, %v", len(replies), err)
	}
	start, last := replies[0].Share, replies[3]
	if last.Share != (policy.Share{Cores: start.Cores - 2, Ways: start.Ways - 1}) || last.Reward <= 0 || len(last.State) != 13 {
		t.Errorf("from %+v, two cores and a way less gave %+v", start, last)
	}
	if replies[2].Result != nil || last.Result == nil || last.Result.Seconds != 6 {
		t.Errorf("the results are %v and %v", replies[2].Result, last.Result)
	}
	if !reflect.DeepEqual(replies[:4], replies[6:]) || reflect.DeepEqual(replies[1], replies[5]) {
		t.Error("the seed and the actions do not decide an episode")
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range [][3]string{
		{"two-services", "", "single service"},
		{"img-dnn", `{"action":0}`, "no episode"},
		{"img-dnn", episode + `{"action":0}`, "no episode"},
		{"img-dnn", `{"reset":1} {"action":5}`, "0 to 4"},
		{"img-dnn", `{"reset":1} {}`, "either"},
		{"img-dnn", `{"reset":1} hello`, "read a request"},
	} {
		if _, err := converse(t, c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: got %v, want %s", c[1], err, c[2])
		}
	}
}
