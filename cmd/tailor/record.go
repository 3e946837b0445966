package main

import (
	"os"
	"time"

	"tailor/agent"
	"tailor/agent/control"
	"tailor/agent/record"
)

const recordUsage = "append every observation and decision to a recording `file`, for tailor report"

// recordAgent makes the agent record its steps. Call finish once it has stopped.
func recordAgent(options *agent.Options, path string) (finish func() error, err error) {
	host, _ := os.Hostname() // it only labels the run
	began := time.Now()
	writer, err := record.Append(path, record.Run{Source: host, Started: began}, options.Log)
	if err != nil {
		return nil, err
	}
	options.Record = func(policy string, c *control.Controller) {
		writer.Add(record.Moment{Time: time.Since(began), Policy: policy}, c)
	}
	return func() error { return writer.Close(nil) }, nil
}
