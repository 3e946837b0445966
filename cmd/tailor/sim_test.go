package main

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"
)

func simJSON(ctx context.Context, t *testing.T, line string) (total map[string]any) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if execute(ctx, strings.Fields(line+" --json"), &stdout, &stderr) != 0 {
		t.Fatalf("%s: %s", line, &stderr)
	}
	if err := json.Unmarshal(stdout.Bytes(), &total); err != nil || total["total"] != true {
		t.Fatalf("%s printed %s: %v", line, &stdout, err)
	}
	return total
}

func TestSimFollowsATraceAndEndsWithItsTotal(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("load.csv", []byte("\ufeffrate,seconds\r\n1,4\r\n2,6\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	total := simJSON(t.Context(), t, "sim img-dnn --trace load.csv")
	if total["seconds"] != 10.0 || total["windows"] != 5.0 || total["interrupted"] != false {
		t.Errorf("total %v", total)
	}
	for _, field := range []string{"qos", "cores", "ways", "batch"} {
		if value, _ := total[field].(float64); value <= 0 {
			t.Errorf("%s is %v", field, total[field])
		}
	}
}

func TestAnInterruptedSimSaysSo(t *testing.T) {
	stopped, stop := context.WithCancel(t.Context())
	stop()
	for _, policy := range []string{"dqn", "oracle"} {
		if total := simJSON(stopped, t, "sim img-dnn --policy "+policy); total["interrupted"] != true {
			t.Errorf("total %v", total)
		}
	}
}
